# @package _global_
defaults:
  - _base@data

data:
  _target_: ldata_pretrain.PretrainDataModule
  max_length: 1024
model:
  _target_: ldata.TokenObjective  # which runs packed rows apart from one another, and without padding
  name: HuggingFaceTB/SmolLM2-135M
  lr: 1e-4
  optimizer: ${optimizer}
