defaults:
  - auto
  - _self_

format: text
