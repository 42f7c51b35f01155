# Masked auto-encoder pre-training for retrieval: docs/retromae.md
defaults:
  - source: auto
  - split: hash
  - sampler: shuffle
  - collator: retromae
  - /model@_global_.model: retromae
  - _self_

_target_: ldata.RetroMAEDataModule
source:
  path: ${ldata.sample:corpus}
tokenizer:
  _target_: ldata.Tokenizer
  name: ${model.name}
  cache_dir: null  # null: the Hugging Face cache
seed: ${seed}
cache_dir: null  # null: $LDATA_CACHE, else ~/.cache/ldata
num_workers: 0
num_proc: null  # processes that prepare the data; null: one for each core

max_seq_length: 512
long_texts: chunk  # or truncate
chinese_words: jieba  # or characters, or spaces
keep_text: false  # true: store each chunk's text too, for a collator of your own
max_example_num_per_dataset: null
tasks: {}  # NAME: {weight, max_example_num_per_dataset, batch_size}

train_test_validation: null  # the hash split's shares in that order, such as 950,49,1
train_datasets_field: train  # the split that each loader reads
val_datasets_field: validation
test_datasets_field: test
