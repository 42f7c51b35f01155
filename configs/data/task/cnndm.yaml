# @package data
# CNN and Daily Mail stories, as in arXiv:2009.01325. The model needs 2,047 positions.
defaults:
  - plain
  - _self_

query:
  format_str: "Article:\n{article}\n\nTL;DR:\n"
  length: 1919
  masked: false
response:
  ref_format_str: "{reference}"
  length: 128
news: sentences
