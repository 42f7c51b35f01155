_target_: ldata.CountSplit
validation: 100
test: 0
seed: 0
from_train: false  # true: also draw from a published training split
