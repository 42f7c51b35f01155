defaults:
  - auto
  - _self_

_target_: ldata.TextSource
