_target_: ldata.LoRA
rank: 8
alpha: 16
dropout: 0.0
target_modules: all-linear  # or a list such as [q_proj, v_proj]
frozen_dtype: float32  # or bfloat16
