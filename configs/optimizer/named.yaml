_target_: ldata.NamedOptimizer
name: ???  # any subclass of torch.optim.Optimizer, such as torch.optim.Adafactor
options: {}  # its arguments beside lr and weight_decay
warmup: 0.1  # steps, or below 1 a share of all steps
schedule: linear  # linear, cosine, constant, wsd or plateau
cooldown: 0.0  # for wsd: the last steps, or below 1 a share of all steps
patience: 10  # for plateau
min_lr: 0.0  # for cosine, wsd and plateau
weight_decay: 0.0
