# It also takes revision, trust_remote_code and from_pretrained: docs/configuration.md
_target_: ldata.EmbedObjective
name: sentence-transformers/all-MiniLM-L6-v2
lr: 2e-5
dropout: null  # null: the model's own
sentence_pooling_method: null  # such as cls, mean, last_token or max; null: the model's own, with its Dense layers
loss: null  # null: infonce; or cosent, angle, cosine_mse, margin_mse
temperature: 0.02
learn_temperature: false
symmetric: false  # also finds each positive's query
cosent_scale: 20.0
normalized: auto  # what the model has saved, else true
negatives_cross_device: true
mask_false_negatives: true
kd_loss_type: kl_div  # or m3_kd_loss
mrl_dims: null  # Matryoshka widths, such as [64,128,384]
rankings_dir: null  # a folder for TREC run files and the metrics of each query
export_sentence_transformers_5: false  # adds a form of the export for that version
micro_batch_tokens: auto  # the most tokens whose activations a rank holds at once
gradient_checkpointing: false
compile: false
optimizer: ${optimizer}
