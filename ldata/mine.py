"""`python -m ldata.mine data.source.path=PAIRS mine.output=FILE [overrides]` adds hard negatives and teacher scores."""

from omegaconf import DictConfig

from ldata.common.errors import UserError
from ldata.runner import cli
from ldata.runner.config import build

CHOICES = {"data": "embed_same_task", "mine": "default"}


def main(config: DictConfig) -> None:
    """Mines negatives for the source's files with the model that a composed config names, and writes the results."""
    # The imports are here, since --help and a mistyped key need not wait for them.
    from ldata.common.hooks import hooks_of
    from ldata.datamodule.base import pipeline_of
    from ldata.recipes.embed_same_task.embedder import Embedder
    from ldata.recipes.embed_same_task.mining import Miner
    from ldata.recipes.embed_same_task.objective import EmbedObjective
    from ldata.runner.assembly import build_objective, check_template, start_from
    from ldata.runner.checkpoints import follow_weights
    from ldata.runner.report.summary import log_origins
    from ldata.runner.side_by_side import side_by_side

    options = build(config, "mine")
    with side_by_side(config, "ldata.mine") as (device, replicas):
        data = build(config, "data")
        follow_weights(config.init_from, data)
        files = options.files(pipeline_of(data).scan().inputs)
        objective = build_objective(config, data)
        if not isinstance(objective, EmbedObjective):
            raise UserError("ldata.mine finds negatives for +data=embed_same_task. Choose no other recipe.")
        start_from(config, objective)
        check_template(config, data)
        log_origins(data)
        embedder = Embedder(objective.encoder, hooks_of(data).text_encoder(), {})
        Miner(options, data, embedder, device, replicas).write_all(files)


if __name__ == "__main__":
    cli.run(main, CHOICES)
