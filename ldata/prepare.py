"""`python -m ldata.prepare +data=NAME [overrides]` builds the store and exits."""

from omegaconf import DictConfig

from ldata.common.launch import Launch
from ldata.runner import cli
from ldata.runner.config import build


def main(config: DictConfig) -> None:
    """Prepares the data that a composed config describes, and prints its summary."""
    from ldata.runner.report.summary import print_summary  # imports torch, which --help need not wait for

    data = build(config, "data")
    data.prepare_data()
    if Launch.detect_with_arrays().rank == 0:  # the summary makes the passes over all rows, which are kept too
        print_summary(data)


if __name__ == "__main__":
    cli.run(main)
