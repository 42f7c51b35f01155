_target_: ldata.NoSplit
