# Weights & Biases; it needs the extra `wandb`. WANDB_MODE=offline keeps the run in output_dir.
wandb:
  _target_: pytorch_lightning.loggers.WandbLogger
  save_dir: ${output_dir}
  project: ${oc.env:WANDB_PROJECT,ldata}
  name: ${output_dir}
