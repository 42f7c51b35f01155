_target_: ldata.FixedLengthCollator
