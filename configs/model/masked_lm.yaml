# It also takes revision, trust_remote_code and from_pretrained: docs/configuration.md
_target_: ldata.MaskedLMObjective
name: google/bert_uncased_L-2_H-128_A-2
from_scratch: false  # true: that architecture with random weights
lr: 5e-5
dropout: null  # null: the model's own
micro_batch_tokens: auto  # the most tokens whose activations a rank holds at once
gradient_checkpointing: false
compile: false
optimizer: ${optimizer}
