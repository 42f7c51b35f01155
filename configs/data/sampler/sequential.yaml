defaults:
  - shuffle
  - _self_

_target_: ldata.SequentialSampler
