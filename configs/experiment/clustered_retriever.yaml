# @package _global_
# The best recipe that was measured for plain pairs: docs/embed_batches.md. The rate and the lengths suit BERT-Tiny.
#   python -m ldata.train +experiment=clustered_retriever data.source.path=pairs.csv
defaults:
  - tiny_retriever
  - override /data/sampler: clustered
  - _self_

data:
  sampler:
    refresh: true
model:
  temperature: 0.03
  lr: 1.5e-4
trainer:
  max_epochs: 4
