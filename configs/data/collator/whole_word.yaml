defaults:
  - token
  - _self_

_target_: ldata.WholeWordMaskCollator
