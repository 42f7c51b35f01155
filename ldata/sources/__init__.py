"""Turns a path into numbered raw rows: JSON, tables, text, Parquet, Arrow, saved datasets and the Hugging Face Hub.

A `Source` lists the `Input`s at a path. An input yields its rows one `Part` at a time, a `ColumnMap` gives their
columns the names that a recipe looks for, and the functions of `fields` read those as the types that it declares.
"""

import lazy_loader

# The public names are listed in __init__.pyi, and imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
