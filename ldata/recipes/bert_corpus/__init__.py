"""`+data=bert_corpus`: masked-LM pre-training."""
