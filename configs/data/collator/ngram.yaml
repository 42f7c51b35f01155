defaults:
  - token
  - _self_

_target_: ldata.NgramMaskCollator
max_ngram: 3
