# @package data
# A document and its summary, under any of their usual column names.
query:
  format_str: "{document}\n\nTL;DR:"
  length: 512
  truncate_field: null  # null: document, or the template's only field
  truncate_text: "\n"  # null: cut by characters
  min_fill: 0.25  # a cut that uses less of the room is made by characters
  masked: true  # false: the padding is real input
  pad_side: left
  padding: null  # the text to pad from; null: spaces
  padding_examples: null  # a file of rows to pad with, as worked examples
response:
  ref_format_str: " {reference}"
  length: 48
  truncate_token: eos  # or a token's id or text; null: none
  strict: false  # true: a reference that is too long is a bad row
  keep_lengths: null  # [LEAST, MOST] tokens of a reference
  list_is: references  # or sentences
news: null  # sentences or bullets: clean up CNN and Daily Mail stories
