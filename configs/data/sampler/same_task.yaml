defaults:
  - shuffle
  - _self_

_target_: ldata.SameTaskSampler
symmetric_batch_size: null  # null: batch_size
small_threshold: 0
drop_threshold: 0
