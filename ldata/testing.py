"""`check_datamodule`: tests a data module against ldata's guarantees, and explains what breaks one."""

from ldata.datamodule.checking import check_datamodule

__all__ = ["check_datamodule"]
