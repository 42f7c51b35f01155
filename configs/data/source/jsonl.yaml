defaults:
  - auto
  - _self_

format: json
