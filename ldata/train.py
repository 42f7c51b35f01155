"""`python -m ldata.train +data=NAME [overrides]` trains a model, exports it and measures it."""

from omegaconf import DictConfig

from ldata.runner import cli


def main(config: DictConfig) -> None:
    """Runs the training that a composed config describes."""
    from ldata.runner.run import train  # imports torch, which --help and a mistyped key need not wait for

    train(config)


if __name__ == "__main__":
    cli.run(main)
