_target_: ldata.Source
path: ???  # a file, folder, glob or Hub id; a list of them; or {train: ..., validation: ..., test: ...}
columns: {}  # FIELD: COLUMN
on_bad_row: error  # or skip
splits_from_names: true
