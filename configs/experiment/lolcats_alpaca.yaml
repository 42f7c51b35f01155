# @package _global_
# LoRA on Alpaca as in HazyResearch/lolcats, without its linear attention. The model is gated on the Hub.
# The export holds the last weights; those with the best validation loss are in checkpoints/best.ckpt.
#   python -m ldata.train +experiment=lolcats_alpaca output_dir=run
#   python -m ldata.evaluate +experiment=lolcats_alpaca init_from=run/checkpoints/best.ckpt
# As it is, it suits one GPU of 40 GB. For 24 GB add model.gradient_checkpointing=true, and for 16 GB also
# model.lora.frozen_dtype=nf4. These follow the estimates in docs/large_models.md.
defaults:
  - /data: instruct
  - /model/lora: default
  - override /data/split: count
  - override /data/collator: stream
  - _self_

data:
  source:
    path: yahma/alpaca-cleaned
  template: alpaca
  max_length: 1024
  max_new_tokens: 1024
  num_workers: 1
  split:
    validation: 200
    test: 200
  sampler:
    batch_size: 8  # there 1, with 8 accumulation steps
model:
  name: meta-llama/Meta-Llama-3-8B
  lr: 1e-4
  metric: rouge
  lora:
    target_modules: [q_proj, k_proj, v_proj, o_proj]
    frozen_dtype: bfloat16
optimizer:
  warmup: 0
  schedule: plateau
  patience: 10
  min_lr: 1e-5
trainer:
  precision: bf16-mixed
  max_epochs: 2
  val_check_interval: 100
  check_val_every_n_epoch: null
callbacks:
  best:
    _target_: pytorch_lightning.callbacks.ModelCheckpoint
    dirpath: ${output_dir}/checkpoints
    filename: best
    monitor: val/loss
    enable_version_counter: false
