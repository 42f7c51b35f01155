# All GPUs over NCCL; without a GPU, trainer.devices processes over gloo.
defaults:
  - default
  - _self_

strategy: ddp
devices: auto
