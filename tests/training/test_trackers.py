"""Settings and figures reach the real libraries: W&B offline, and MLflow on a local store."""

import csv
import json
import warnings

import pytest
import torch
import yaml
from pytorch_lightning import Callback

from tests.support import metrics_of

EACH_STEP = ["trainer.log_every_n_steps=1", "optimizer.schedule=constant", "optimizer.warmup=0"]


@pytest.fixture(autouse=True)
def _local_trackers(monkeypatch, tmp_path):
    settings = {"MODE": "offline", "BASE_URL": "http://127.0.0.1:9", "API_KEY": "0" * 40, "ERROR_REPORTING": "false"}
    settings |= {"CONSOLE": "off", "SILENT": "true", "X_DISABLE_META": "true", "X_DISABLE_STATS": "true"}
    settings |= {f"{kind}_DIR": str(tmp_path / "of_wandb") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def test_settings_and_the_gradients_norm_reach_the_default_loggers(train, tmp_path):
    plain = [*EACH_STEP, "optimizer=sgd", "trainer.max_steps=1", "trainer.gradient_clip_val=null"]
    train(*plain, "model.lr=0", "output_dir=before")
    train(*plain, "data.source.storage_options.secret=hunter22")
    for logger in ("csv", "tensorboard"):
        text = (tmp_path / "out" / logger / "version_0/hparams.yaml").read_text()
        assert (yaml.safe_load(text)["model"]["lr"], "hunter22" in text) == (0.01, False)
    rows = csv.DictReader((tmp_path / "out/csv/version_0/metrics.csv").read_text().splitlines())
    [logged] = [row for row in rows if row["train/gradient_norm"]]
    before, after = (torch.load(tmp_path / run / "checkpoints/last.ckpt")["state_dict"] for run in ("before", "out"))
    moved = torch.nn.utils.get_total_norm([after[name] - before[name] for name in after])
    assert (logged["step"], float(logged["train/gradient_norm"])) == ("0", pytest.approx(float(moved) / 0.01, rel=1e-3))


class NotesWandb(Callback):
    def on_train_end(self, trainer, objective):
        run = trainer.logger.experiment
        with open("runs.jsonl", "a") as file:  # noqa: PTH123
            print(json.dumps([run.id, run.config["model"]["lr"], "train/loss" in dict(run.summary)]), file=file)


def test_in_wandb_a_sweep_makes_a_run_each_and_a_resumed_job_goes_on_in_its_own(train, tmp_path):
    settings = [*EACH_STEP, "logger=wandb", f"+callbacks.notes._target_={__name__}.NotesWandb"]
    train(*settings, "trainer.max_steps=1", "model.lr=0.1,0.2", "--multirun")
    train(*settings, "trainer.max_steps=2", "model.lr=0.2", "output_dir=out/1", "resume=auto")
    first, second, resumed = map(json.loads, (tmp_path / "runs.jsonl").read_text().splitlines())
    assert (first[1:], second[1:]) == ([0.1, True], [0.2, True])
    assert first[0] != second[0] == resumed[0]


def test_in_mlflow_too_and_its_metrics_keep_their_cut_offs(train, tmp_path):
    from mlflow import MlflowClient

    settings = [*EACH_STEP, "logger=mlflow", "resume=auto"]
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        train(*settings, "trainer.max_steps=1")
        train(*settings, "trainer.max_steps=12")
        train(*settings, "trainer.max_steps=1", "output_dir=other")
    client = MlflowClient()
    other, resumed = client.search_runs([client.get_experiment_by_name("ldata").experiment_id])
    assert (other.info.run_name, resumed.info.status) == ("other", "FINISHED")
    assert (resumed.data.params["trainer.max_steps"], resumed.data.tags["now.trainer.max_steps"]) == ("1", "12")
    assert [entry.step for entry in client.get_metric_history(resumed.info.run_id, "train/loss")] == list(range(12))
    assert resumed.data.metrics["val/ndcg_at_10"] == pytest.approx(metrics_of(tmp_path / "out")["val/ndcg@10"])
    assert resumed.data.metrics["val/loss"] == pytest.approx(metrics_of(tmp_path / "out")["val/loss"], rel=1e-5)


def test_progress_is_brief_in_a_file_and_can_be_turned_off(train, monkeypatch):
    output = train("trainer.max_epochs=2")
    assert [line.partition(",")[0] for line in output.splitlines() if line.startswith(("Step", "Epoch"))] == ["Step 1"]
    assert 0 < output.count("Preparing:") <= 3
    monkeypatch.setenv("TQDM_DISABLE", "1")
    output = train("output_dir=quiet", "data.cache_dir=other")
    assert not any(word in output for word in ("Step ", "Preparing:", "it/s"))
