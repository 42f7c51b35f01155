# One GPU if there is one, else the CPU. Any argument of Lightning's Trainer can be set as trainer.NAME=VALUE.
_target_: pytorch_lightning.Trainer
default_root_dir: ${output_dir}
accelerator: auto
devices: 1
precision: null  # null: bf16-mixed on a GPU that has it, else 32-true
max_epochs: null  # null: one epoch, or as many as trainer.max_steps takes
max_steps: -1
gradient_clip_val: 1.0
log_every_n_steps: 10
num_sanity_val_steps: 0
enable_model_summary: false
