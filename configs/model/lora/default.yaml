_target_: ldata.LoRA
rank: 8
alpha: 16
dropout: 0.0
target_modules: all-linear  # or a list such as [q_proj, v_proj]
frozen_dtype: float32  # or bfloat16, or nf4 for 4 bits
tokens: auto  # whose rows are trained too: new ones and those that the base never trained; or none, appended, a list
base: null  # if model.name is an adapter: its base model, where that is not the one which it names
