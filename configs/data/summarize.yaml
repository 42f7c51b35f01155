# Summarisation with fixed-length contexts and references: docs/summarize.md
defaults:
  - _base
  - collator: fixed_length
  - /model@_global_.model: summarize
  - _self_
  - task: plain

_target_: ldata.SummarizeDataModule
source:
  path: ${ldata.sample:summarize}

all_fields: false  # true: batches and sample files hold each raw row
num_queries: null  # generate for the first test rows only
