"""`python -m ldata.export init_from=CHECKPOINT output_dir=FOLDER` writes a checkpoint's model to `FOLDER/export`."""

from omegaconf import DictConfig

from ldata.runner import cli


def main(config: DictConfig) -> None:
    """Exports the checkpoint that a composed config names."""
    from ldata.runner.run import export  # imports torch, which --help and a mistyped key need not wait for

    export(config)


if __name__ == "__main__":
    cli.run(main, run_from="init_from")
