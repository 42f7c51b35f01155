# Summarisation with fixed-length contexts and references: docs/summarize.md
defaults:
  - source: auto
  - split: hash
  - sampler: shuffle
  - collator: fixed_length
  - /model@_global_.model: summarize
  - _self_
  - task: plain

_target_: ldata.SummarizeDataModule
source:
  path: ${ldata.sample:summarize}
tokenizer:
  _target_: ldata.Tokenizer
  name: ${model.name}
  cache_dir: null  # null: the Hugging Face cache
seed: ${seed}
cache_dir: null  # null: $LDATA_CACHE, else ~/.cache/ldata
num_workers: 0
num_proc: 1  # processes that prepare the data; null: one for each core

all_fields: false  # true: batches and sample files hold each raw row
num_queries: null  # generate for the first test rows only
max_example_num_per_dataset: null
tasks: {}  # NAME: {weight, max_example_num_per_dataset, batch_size}
