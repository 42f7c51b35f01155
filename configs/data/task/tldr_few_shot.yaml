# @package data
# Posts after worked examples, which fill the room that each post leaves.
defaults:
  - tldr
  - _self_

query:
  format_str: "Subreddit: r/{subreddit}\n\nTitle: {title}\n\n{post}\n\nTL;DR:"
  length: 1999
  padding_examples: ${ldata.sample:summarize/train.jsonl}
response:
  truncate_token: "\n"
