# What every data module takes. A recipe extends it, and adds its _target_, its model and its own options.
defaults:
  - source: auto
  - split: hash
  - sampler: shuffle
  - _self_

tokenizer:
  _target_: ldata.Tokenizer
  name: ${model.name}
  cache_dir: null  # null: the Hugging Face cache
  # It also takes revision, trust_remote_code and from_pretrained. The first two follow the model's, if it has that name.
seed: ${seed}
cache_dir: null  # null: $LDATA_CACHE, else ~/.cache/ldata
num_workers: null  # null: 1 on a GPU, else 0
num_proc: 1  # processes that prepare the data; null: one for each core
max_example_num_per_dataset: null
tasks: {}  # NAME: {weight, max_example_num_per_dataset, batch_size}
