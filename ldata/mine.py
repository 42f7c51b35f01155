"""`python -m ldata.mine data.source.path=PAIRS mine.output=FILE [overrides]` adds hard negatives and teacher scores."""

from omegaconf import DictConfig

from ldata import cli

CHOICES = {"data": "embed_same_task", "mine": "default"}


def main(config: DictConfig) -> None:
    from ldata.training.runner import mine  # imports torch, which --help and a mistyped key need not wait for

    mine(config)


if __name__ == "__main__":
    cli.run(main, CHOICES)
