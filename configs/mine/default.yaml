# python -m ldata.mine: docs/embed_mining.md
_target_: ldata.recipes.embed_same_task.mining.Mining
output: null  # a .jsonl file; for several tasks or splits, a folder
negatives: 7
range_min: 0  # ranks, counted from 0 without the positives
range_max: 100
margin: 0.0  # below the positive's similarity; null: any
sampling: top  # or random
corpus: null  # further passages
cross_encoder: null  # such as cross-encoder/ms-marco-MiniLM-L6-v2
teacher_margin: null  # below the positive's teacher score
