# It also takes revision, trust_remote_code and from_pretrained: docs/configuration.md
_target_: ldata.EmbedObjective
name: sentence-transformers/all-MiniLM-L6-v2
lr: 2e-5
dropout: null  # null: the model's own
sentence_pooling_method: null  # such as cls, mean, last_token or max; null: the model's own, with its Dense layers
temperature: 0.02
normalized: true
negatives_cross_device: true
mask_false_negatives: true
kd_loss_type: kl_div  # or m3_kd_loss
mrl_dims: null  # Matryoshka widths, such as [64,128,384]
rankings_dir: null  # a folder for TREC run files and the metrics of each query
micro_batch_tokens: auto  # the most tokens whose activations a rank holds at once
gradient_checkpointing: false
compile: false
optimizer: ${optimizer}
