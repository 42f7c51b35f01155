"""`python -m ldata.evaluate +data=NAME model.name=FOLDER_OR_HUB_ID [overrides]` scores a model on held-out rows."""

from omegaconf import DictConfig

from ldata import cli


def main(config: DictConfig) -> None:
    from ldata.training.runner import evaluate  # imports torch, which --help and a mistyped key need not wait for

    evaluate(config)


if __name__ == "__main__":
    cli.run(main)
