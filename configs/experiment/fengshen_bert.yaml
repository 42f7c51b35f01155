# @package _global_
# Chinese BERT-base from random weights, as IDEA-CCNL/Fengshenbang-LM pre-trains it on WuDao with 2 GPUs.
#   python -m ldata.train +experiment=fengshen_bert data.source.path=corpus/ trainer=ddp
defaults:
  - /data: bert_corpus
  - _self_

data:
  max_length: 512
  num_workers: 1
  split:
    validation: 0.001
    test: 0.049
  sampler:
    batch_size: 32
    eval_batch_size: 64
  collator:
    mask_rate: 0.15
model:
  name: google-bert/bert-base-chinese
  from_scratch: true
  lr: 1e-5
optimizer:
  warmup: 0.001
  weight_decay: 0.01
trainer:
  max_epochs: 1
  val_check_interval: 0.1
callbacks:
  checkpoint:
    every_n_steps: 5000
