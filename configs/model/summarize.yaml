# It also takes revision, trust_remote_code and from_pretrained: docs/configuration.md
_target_: ldata.SummarizeObjective
name: distilbert/distilgpt2
lr: 5e-5
dropout: null  # null: the model's own
micro_batch_tokens: auto  # the most tokens whose activations a rank holds at once
gradient_checkpointing: false
compile: false
optimizer: ${optimizer}

temperature: null  # with neither this nor top_p, generation is greedy
top_p: null
responses_per_query: 1
responses_per_query_per_batch: 1
orig_model: null  # a second model, whose log-probabilities the sample files hold too
samples_dir: ${output_dir}/samples  # a folder or URL; null: write none
