defaults:
  - auto
  - _self_

format: saved
