# Instruction and chat tuning: docs/instruct.md
defaults:
  - _base
  - collator: padded
  - /model@_global_.model: instruct
  - _self_

_target_: ldata.InstructDataModule
source:
  path: ${ldata.sample:instruct}

template: auto  # alpaca, chat, or a format string such as "Q: {instruction}\nA: "
chat_template: null  # Jinja; null: the tokenizer's
system_prompt: null  # for rows without one
special_tokens_in_text: false  # true: for files that are templated already
encoder_decoder: null  # null: as the model's config says

max_length: 1024
max_new_tokens: 128
min_document_length: null
max_document_length: null
