_target_: ldata.TokenMaskCollator
mask_rate: 0.15
if_padding: false  # true: pad to data.max_length, not to the longest row
