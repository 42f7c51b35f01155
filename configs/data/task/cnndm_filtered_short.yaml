# @package data
# Only stories whose highlights are as short as a TL;DR.
defaults:
  - cnndm
  - _self_

query:
  length: 1999
response:
  length: 48
  keep_lengths: [24, 48]
