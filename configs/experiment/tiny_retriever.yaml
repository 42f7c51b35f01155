# @package _global_
# A plain retriever from BERT-Tiny, without instructions or examples.
#   python -m ldata.train +experiment=tiny_retriever data.source.path=retrieval.jsonl
defaults:
  - /data: embed_same_task
  - _self_

data:
  use_prompts: false
  train_group_size: 2
  sampler:
    batch_size: 32
  collator:
    query_max_len: 128
    passage_max_len: 128
model:
  name: google/bert_uncased_L-2_H-128_A-2
  sentence_pooling_method: mean
  temperature: 0.05
  lr: 2e-4
trainer:
  max_epochs: 2
