import pytest

from tests.support import embed_rows, write_rows


@pytest.fixture
def train(command, tiny_model, tmp_path):
    """Five steps an epoch."""
    write_rows(tmp_path / "task.jsonl", embed_rows(24))
    defaults = ["data=embed_same_task", "data.source.path=task.jsonl", f"model.name={tiny_model()}", "output_dir=out"]
    defaults += ["data/split=count", "data.split.validation=4", "data.sampler.batch_size=4", "model.lr=0.01"]

    def train(*overrides, status=0):
        actual, output = command(*defaults, *overrides)
        assert actual == status, output
        return output

    return train
