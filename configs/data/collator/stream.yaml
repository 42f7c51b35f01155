defaults:
  - packed
  - _self_

_target_: ldata.StreamCollator
