# @package _global_
# RetroMAE as FlagOpen/FlagEmbedding pre-trains BGE, there on 24 GPUs.
#   python -m ldata.train +experiment=bge_retromae data.source.path=corpus/ trainer=ddp
defaults:
  - /data: retromae
  - _self_

data:
  max_seq_length: 512
  long_texts: truncate
  num_workers: 1
  sampler:
    batch_size: 720
    drop_last: true
  collator:
    encoder_mlm_probability: 0.3
    decoder_mlm_probability: 0.5
    compact: true
model:
  name: BAAI/bge-large-en
  lr: 2e-5
optimizer:
  warmup: 0
trainer:
  max_epochs: 2
