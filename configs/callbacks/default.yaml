checkpoint:
  _target_: ldata.LastCheckpoint
  output_dir: ${output_dir}
  every_n_steps: 500  # and at the end of each epoch and of the run
  keep_every: null  # steps; each multiple of this is kept as step-N.ckpt
  keep_last: null  # and so are the newest so many checkpoints
  in_background: true  # under trainer=fsdp, training goes on while a checkpoint is written
progress:
  _target_: ldata.ProgressBar
