_target_: ldata.HashSplit
validation: 0.05
test: 0.0
seed: 0
from_train: false  # true: also draw from a published training split
