defaults:
  - masked_lm
  - _self_

_target_: ldata.RetroMAEObjective
