# For a model that does not fit one GPU: each rank keeps a part of the weights, the gradients and the optimiser's state.
defaults:
  - default
  - _self_

strategy:
  _target_: ldata.ShardedStrategy
  shards: all  # the ranks over which one copy of the model is spread: all, node or a number
devices: auto
