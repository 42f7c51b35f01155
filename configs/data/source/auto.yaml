_target_: ldata.Source
path: ???  # a file, folder, glob, URL or Hub id; a list of them; or {train: ..., validation: ..., test: ...}
columns: {}  # FIELD: COLUMN, or a path such as answers.text, or a list of them
on_bad_row: error  # or skip
splits_from_names: true
split_column: null  # a column that says train, validation or test

format: null  # json, csv, text, parquet, arrow, workbook or saved; null: by each file's name
encoding: null  # null: UTF-8, or as a byte order mark says
delimiter: null  # null: comma, semicolon or tab
quoting: null  # null: yes, but with tabs as the file shows
column_names: null  # for a table without a header
text_rows: line  # or paragraph, or file
sheet: null  # of a workbook; null: all that hold data
files: {}  # any of these options for some files only, by a part of their names: {qrels: {delimiter: space}}
reading_version: 2  # 1: as the first release read files, for its checkpoints

max_record_mb: 64
max_depth: 100
max_expansion: 250  # of a compressed file

storage_options: {}  # for fsspec, such as endpoint_url or anon
retries: 3
prepared_only: false  # true: use what was last prepared from this path, without looking at it
