# @package _global_
# bge-en-icl (arXiv:2409.15700). Batch sizes are global: the published 16 for each of 8 GPUs is 128. Its data is
# cfli/bge-e5data on the Hub, whose splits are the tasks.
#   GPUs of 24 GB or more   python -m ldata.train +experiment=bge_en_icl trainer=ddp
#   4 or more of 16 GB      python -m ldata.train +experiment=bge_en_icl trainer=fsdp
#   1 to 3 of 16 GB         python -m ldata.train +experiment=bge_en_icl trainer=ddp model.lora.frozen_dtype=nf4
# These follow the estimates in docs/large_models.md.
defaults:
  - /data: embed_same_task
  - /model/lora: default
  - override /data/split: none
  - _self_

data:
  source:
    path: cfli/bge-e5data
  train_group_size: 8
  symmetric_train_group_size: 8
  max_class_neg: 7
  sampler:
    batch_size: 128
    symmetric_batch_size: 256
    drop_last: true
  collator:
    query_max_len: 2048
    passage_max_len: 512
    example_query_max_len: 256
    example_passage_max_len: 256
    max_examples: 5
    knowledge_distillation: true
    sub_batch_size: 64
model:
  name: mistralai/Mistral-7B-v0.1
  sentence_pooling_method: last_token
  lr: 1e-4
  gradient_checkpointing: true
  lora:
    rank: 32
    alpha: 64
    dropout: 0.1
    target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
    frozen_dtype: bfloat16
optimizer:
  warmup: 100
trainer:
  precision: bf16-mixed  # published: fp16
