# AdamW with its two moments in 8 bits: 2 bytes a weight in place of 8. It needs bitsandbytes.
defaults:
  - named
  - _self_

name: bitsandbytes.optim.AdamW8bit
