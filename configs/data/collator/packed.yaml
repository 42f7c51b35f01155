_target_: ldata.PackedCollator
chunk_size: null  # null: data.max_length
