# @package data
# Only stories with long highlights, written as bullets.
defaults:
  - cnndm
  - _self_

query:
  length: 1983
response:
  length: 64
  keep_lengths: [48, 64]
news: bullets
