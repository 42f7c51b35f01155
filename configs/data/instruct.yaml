# Instruction and chat tuning: docs/instruct.md
defaults:
  - source: auto
  - split: hash
  - sampler: shuffle
  - collator: padded
  - /model@_global_.model: instruct
  - _self_

_target_: ldata.InstructDataModule
source:
  path: ${ldata.sample:instruct}
tokenizer:
  _target_: ldata.Tokenizer
  name: ${model.name}
  cache_dir: null  # null: the Hugging Face cache
seed: ${seed}
cache_dir: null  # null: $LDATA_CACHE, else ~/.cache/ldata
num_workers: 0
num_proc: 1  # processes that prepare the data; null: one for each core

template: auto  # alpaca, chat, or a format string such as "Q: {instruction}\nA: "
chat_template: null  # Jinja; null: the tokenizer's
system_prompt: null  # for rows without one
special_tokens_in_text: false  # true: for files that are templated already
encoder_decoder: null  # null: as the model's config says

max_length: 1024
max_new_tokens: 128
min_document_length: null
max_document_length: null
max_example_num_per_dataset: null
tasks: {}  # NAME: {weight, max_example_num_per_dataset, batch_size}
