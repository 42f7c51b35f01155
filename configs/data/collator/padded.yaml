_target_: ldata.PaddedCollator
pad_to_multiple_of: 1
