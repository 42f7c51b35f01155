# @package _global_
# The SCROLLS benchmark, from a folder with DATASET/train.jsonl and DATASET/validation.jsonl. A folder's name chooses
# its metric. The published test sets have no answers, so the validation sets are what is scored.
#   python -m ldata.train +experiment=scrolls 'data.source.path="scrolls/*/*n.jsonl"' output_dir=run
#   python -m ldata.evaluate +experiment=scrolls 'data.source.path="scrolls/*/*n.jsonl"' model.name=run/export
defaults:
  - /data: instruct
  - override /data/split: given
  - _self_

data:
  template: "{instruction}\n\nAnswer:\n"
  max_length: 8192
  max_new_tokens: 1024
  sampler:
    batch_size: 8
    test_batch_size: 1
model:
  gradient_checkpointing: true
