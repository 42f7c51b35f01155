checkpoint:
  _target_: ldata.LastCheckpoint
  output_dir: ${output_dir}
  every_n_steps: 500  # and at the end of each epoch and of the run
progress:
  _target_: pytorch_lightning.callbacks.TQDMProgressBar
