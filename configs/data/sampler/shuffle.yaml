_target_: ldata.ShuffleSampler
batch_size: 32  # over all ranks
drop_last: false
eval_batch_size: null  # null: as in training
test_batch_size: null  # null: eval_batch_size
mix_temperature: 1.0  # higher: small sources get more of an epoch
block_size: null  # rows that are read together, for a store that is larger than memory; null: shuffle single rows
blocks_at_once: 64
