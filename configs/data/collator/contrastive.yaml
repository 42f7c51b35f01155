_target_: ldata.ContrastiveCollator
query_max_len: null  # null: what the model has saved, else 256
passage_max_len: null
knowledge_distillation: false
shuffle_ratio: 0.0
sub_batch_size: null
pad_to_multiple_of: 8
padding_side: right
