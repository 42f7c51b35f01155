_target_: ldata.GivenSplit
