# @package data
# Reddit posts, as in arXiv:2009.01325.
defaults:
  - plain
  - _self_

query:
  format_str: "SUBREDDIT: r/{subreddit}\n\nTITLE: {title}\n\nPOST: {post}\n\nTL;DR:"
  truncate_field: post
  masked: false
