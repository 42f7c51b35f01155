# Masked-LM pre-training on a corpus of documents: docs/bert_corpus.md
defaults:
  - _base
  - collator: ngram
  - /model@_global_.model: masked_lm
  - _self_

_target_: ldata.BertCorpusDataModule
source:
  path: ${ldata.sample:corpus}
num_proc: null  # processes that prepare the data; null: one for each core

max_length: 512
long_texts: chunk  # or truncate
chinese_words: jieba  # or characters, or spaces
keep_text: false  # true: store each chunk's text too, for a collator of your own

train_test_validation: null  # the hash split's shares in that order, such as 950,49,1
train_datasets_field: train  # the split that each loader reads
val_datasets_field: validation
test_datasets_field: test
