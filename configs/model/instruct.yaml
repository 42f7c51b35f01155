# It also takes revision, trust_remote_code and from_pretrained: docs/configuration.md
_target_: ldata.InstructObjective
name: HuggingFaceTB/SmolLM2-135M-Instruct
lr: 2e-5
dropout: null  # null: the model's own
metric: auto  # a task's scrolls_score: rouge, f1, exact_match or a SCROLLS dataset's name
micro_batch_tokens: auto  # the most tokens whose activations a rank holds at once
gradient_checkpointing: false
compile: false
optimizer: ${optimizer}

temperature: null  # with none of these four, generation is greedy
top_p: null
top_k: null
min_p: null
repetition_penalty: null
