# The root config. `+data=NAME` adds a recipe: its data module and its model.
defaults:
  - _self_
  - optimizer: adamw
  - trainer: default
  - logger: [csv, tensorboard]
  - callbacks: default
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 42
output_dir: null  # null: a new folder under outputs/
resume: null  # auto (output_dir's last checkpoint, if there is one) or a checkpoint's path
init_from: null  # a checkpoint whose weights start a new run
monitor: null  # a validation metric, such as val/ndcg@10: the weights with its best value are kept and exported
patience: null  # stop after this many validations without a better monitor
input_path: null  # for ldata.evaluate: a folder of sample files to score, in place of a model

# The runner writes to output_dir; Hydra itself leaves no folder behind.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: outputs
    subdir: .
