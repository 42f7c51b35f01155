_target_: ldata.Source
path: ???  # a file, folder, glob, URL or Hub id; a list of them; or {train: ..., validation: ..., test: ...}
columns: {}  # FIELD: COLUMN
on_bad_row: error  # or skip
splits_from_names: true
format: null  # null: by each file's name
storage_options: {}  # for fsspec, such as endpoint_url or anon
retries: 3
