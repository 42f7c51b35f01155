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
chat_template: null  # Jinja text, a file or another model; null: the tokenizer's
chat_template_kwargs: {}  # the template's variables, such as enable_thinking
end_of_turn_tokens: null  # null: found in the template's output
date: "2026-01-01"  # what a template's clock shows
added_special_tokens: null
added_tokens: null
system_prompt: null  # for rows without one
special_tokens_in_text: false  # true: for files that are templated already
encoder_decoder: null  # null: as the model's config says
encoding_version: null  # null: 2, unless a checkpoint or a store without its source has 1

train_on: answers  # or last_answer
prompt_weight: 0.0  # 1: the prompt counts as much as the answers

max_length: 1024
max_new_tokens: 128
min_document_length: null
max_document_length: null
