# @package _global_
# Tunes all weights of Llama 3.1 8B on eight GPUs of 80 GB; docs/large_models.md has the estimate. The model is gated on
# the Hub. A checkpoint takes 96 GB of disk, and two are kept. For a base model, also set data.template.
#   python -m ldata.train +experiment=full_8b data.source.path=chats.jsonl output_dir=run resume=auto
defaults:
  - /data: instruct
  - override /data/collator: packed
  - override /trainer: fsdp
  - _self_

data:
  max_length: 4096
  sampler:
    batch_size: 32  # packs
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  lr: 5e-6
  gradient_checkpointing: true
optimizer:
  warmup: 0.03
trainer:
  devices: 8
  precision: bf16-mixed
  max_epochs: 2
