defaults:
  - contrastive
  - _self_

_target_: ldata.InContextCollator
max_examples: null  # null: 5 for a decoder, 0 for an encoder
retrieval_use_examples: true
example_query_max_len: null  # null: what an export has saved, else 64
example_passage_max_len: null  # likewise, else 96
reserved_query_len: null  # null: half of query_max_len, at most 512
