# For the embedder: batches of similar rows. docs/embed_batches.md
defaults:
  - same_task
  - _self_

_target_: ldata.ClusteredSampler
cluster_size: null  # null: half a batch, at most 64
model: null  # whose embeddings group the rows; null: the base model
refresh: false  # true: from the second epoch on, the model that is being trained
window: 131072  # the most rows that are clustered at once
output_dir: ${output_dir}
