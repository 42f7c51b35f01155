defaults:
  - auto
  - _self_

_target_: ldata.HubSource
config: null
revision: null
splits: null  # null: all
