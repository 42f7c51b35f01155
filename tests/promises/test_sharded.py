"""`trainer=fsdp` on real ranks gives one process's result. test_ranks.py and test_kills.py have it for every recipe."""

import copy
from functools import partial

import pytest
import torch
import transformers
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.distributed.tensor import DTensor

import ldata
from ldata import evaluate, export
from ldata.modeling import load_weights
from ldata.modeling.deferred import Deferred
from tests.promises.conftest import RECIPES
from tests.ranks import Job
from tests.support import assert_same_export, exported_weights, final_weights, metrics_of, quiet_trainer
from tests.test_docs import FILES

SMALL = [
    *["data/split=count", "data.split.validation=5", "data.split.test=3", "data.sampler.batch_size=5"],
    *["model.dropout=0", "model.lr=0.05", "optimizer=sgd", "optimizer.schedule=constant", "optimizer.warmup=0"],
    *["trainer.max_steps=3", "logger=none", "trainer.enable_progress_bar=false"],
]


@pytest.fixture
def settings_of(tmp_path, tiny_model):
    def settings(name):
        recipe = RECIPES[name]
        return [*recipe.overrides(tmp_path / "data", partial(tiny_model, layers=2)), *recipe.in_parts, *SMALL]

    return settings


@pytest.fixture
def sharded(tmp_path, monkeypatch):
    """Runs a command on ranks, and returns all that they have printed."""
    monkeypatch.chdir(tmp_path)

    def run(*overrides, ranks=2, command="train", status=0):
        log = tmp_path / "ranks.log"
        log.unlink(missing_ok=True)
        with Job(command, [[*overrides, "trainer=fsdp"]] * ranks, log) as job:
            assert job.statuses() == [status] * ranks, log.read_text()
        return log.read_text()

    return run


@pytest.fixture
def compare(command, sharded):
    """Trains into the folders `one` and `sharded`, which must end alike."""

    def run(*settings, ranks=2, also=()):
        status, output = command(*settings, "output_dir=one")
        assert status == 0, output
        output = sharded(*settings, *also, "output_dir=sharded", ranks=ranks)
        torch.testing.assert_close(final_weights("sharded"), final_weights("one"), rtol=0, atol=1e-5)
        assert metrics_of("sharded") == pytest.approx(metrics_of("one"), rel=1e-4, abs=1e-4)
        assert_same_export("one/export", "sharded/export")
        return output

    return run


class CountsWholeLayers(Callback):
    """Fails if more than the running layer and its neighbour is ever whole, from loading on."""

    def setup(self, trainer, objective, stage):
        self.layers = ldata.hooks_of(objective).backbone().layers
        assert self.count() == 0

    def on_fit_start(self, trainer, objective):
        for layer in self.layers:
            next(layer.children()).register_forward_hook(self.check)

    def check(self, *arguments):
        assert 1 <= self.count() <= 2

    def count(self):
        matrices = [next(weight for weight in layer.parameters() if weight.ndim > 1) for layer in self.layers]
        return sum(not isinstance(matrix, Deferred | DTensor) for matrix in matrices)


def test_fewer_rows_than_ranks_with_clipping_and_the_best_weights(compare, command, sharded, settings_of, tiny_model):
    settings = [*settings_of("instruct"), f"model.name={tiny_model('chat', head=True, layers=4)}"]
    settings += ["data.sampler.batch_size=2", "trainer.gradient_clip_val=0.5", "optimizer.momentum=0.5"]
    # Accuracy stays at 0, so the first validation is the best.
    settings += ["monitor=val/accuracy", "trainer.val_check_interval=1", "callbacks.checkpoint.keep_every=2"]
    also = [f"+callbacks.{name}._target_={__name__}.{name}" for name in ("CountsWholeLayers", "StagesAsOnAGpu")]
    compare(*settings, ranks=3, also=also)
    assert metrics_of("sharded")["best_step"] == 1

    # Its checkpoints serve one process.
    kept = "sharded/checkpoints/step-2.ckpt"
    assert command(*settings, f"resume={kept}", "output_dir=branch")[0] == 0
    torch.testing.assert_close(final_weights("branch"), final_weights("one"), rtol=0, atol=1e-5)
    best = "init_from=sharded/checkpoints/best.ckpt"
    assert command(*settings, best, "output_dir=again", main=export.main)[0] == 0
    assert_same_export("one/export", "again/export")
    assert command(*settings, best, "output_dir=measured", main=evaluate.main)[0] == 0
    sharded(*settings, "init_from=one/checkpoints/best.ckpt", "output_dir=on_ranks", command="evaluate")
    for folder in ("measured", "on_ranks"):
        assert metrics_of(folder)["val/loss"] == pytest.approx(metrics_of("one")["val/loss"], abs=1e-4)

    with open("sharded/checkpoints/last.ckpt/__1_0.distcp", "r+b") as file:  # noqa: PTH123
        file.seek(2000)
        file.write(b"damage")
    with pytest.warns(ldata.DataWarning, match="last.ckpt, which is damaged"):
        status, output = command(*settings, "resume=auto", "output_dir=sharded")
    assert (status, "previous.ckpt, after step 2" in output) == (0, True)


def test_copies_of_a_sharded_embedder_with_a_learned_temperature_and_clusters_of_its_own(compare, settings_of):
    settings = [*settings_of("embed_same_task"), "model.learn_temperature=true", "trainer.gradient_clip_val=0.5"]
    compare(
        *settings, "data/sampler=clustered", "data.sampler.refresh=true", ranks=4, also=["trainer.strategy.shards=2"]
    )


def test_lora_with_trained_rows_of_tokens_resumes_and_is_merged(compare, sharded, settings_of):
    settings = [*settings_of("instruct, packed"), "model/lora=default", "model.lora.tokens=[1,2]", "model.lr=0.5"]
    sharded(*settings, "trainer.max_steps=1", "output_dir=sharded")
    compare(*settings, also=["resume=auto"])
    assert all("lora_" in name or "trainable_tokens" in name for name in final_weights("sharded"))
    torch.testing.assert_close(exported_weights("sharded/export/adapter"), exported_weights("one/export/adapter"))


def test_an_encoder_decoder_trains_and_generates(compare, settings_of, tiny_model, tmp_path):
    compare(*settings_of("instruct"), f"model.name={tiny_model('t5', head=True, layers=2)}", "data.template=alpaca")
    one, other = ((tmp_path / run / "predictions.jsonl").read_text() for run in ("one", "sharded"))
    assert one == other


def test_bfloat16_and_adamw_are_near_one_process(command, sharded, settings_of):
    assert "does not compute" not in sharded(*settings_of("instruct"), "trainer.precision=bf16-mixed")  # generation
    settings = [*settings_of("retromae"), "trainer.precision=bf16-mixed", "optimizer=adamw", "model.lr=0.01"]
    settings += ["model.from_scratch=true", "model.gradient_checkpointing=true"]
    assert command(*settings, "output_dir=one")[0] == 0
    sharded(*settings, "output_dir=sharded")
    assert metrics_of("sharded")["val/loss"] == pytest.approx(metrics_of("one")["val/loss"], rel=1e-3)


class StagesAsOnAGpu(Callback):
    def on_fit_start(self, trainer, objective):
        trainer.strategy._ShardedStrategy__writer._is_on_host = False


class Classifier(ldata.RowObjective):
    """It calls the model more often for some rows, has weights that few steps or none use, and exports by itself."""

    def __init__(self, name, data, **options):
        known = ("lr", "optimizer", "dropout", "micro_batch_tokens")
        super().__init__(name, data, **{option: options[option] for option in known})
        self.rare = torch.nn.Linear(2, 2)
        self.unused = torch.nn.Linear(2, 2)
        self.register_parameter("average", torch.nn.Parameter(torch.zeros(2, 2), requires_grad=False))

    def load_model(self, config):
        return load_weights(transformers.AutoModelForSequenceClassification, config)

    def measure(self, batch):
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        logits = self.model(**inputs).logits
        is_rare = batch["row_ids"] % 4 == 0
        if is_rare.any():
            logits = logits + is_rare[:, None] * self.rare(self.model(**inputs).logits)
        return {"loss": torch.nn.functional.cross_entropy(logits, batch["row_ids"] % 2, reduction="none")}

    def on_train_batch_end(self, *arguments):
        super().on_train_batch_end(*arguments)
        self.average.data.lerp_(self.rare.weight.detach(), 0.5)

    def export(self, folder):
        self.model.save_pretrained(folder)
        torch.save(self.rare.state_dict(), folder / "rare.pt")


class Distilling(Classifier):
    """Its teacher is a moving average that validation skips, and it freezes and shrinks weights in mid-run."""

    def __init__(self, name, data, **options):
        super().__init__(name, data, **options)
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)

    def measure(self, batch):
        ours = self.model(batch["input_ids"], batch["attention_mask"]).logits
        theirs = self.teacher(batch["input_ids"], batch["attention_mask"]).logits if self.training else 0
        return {"loss": (ours - theirs - 1).square().mean(dim=1)}

    def on_train_batch_start(self, batch, index):
        self.model.get_input_embeddings().requires_grad_(self.global_step != 1)
        self.move_teacher()

    def on_train_batch_end(self, *arguments):
        super().on_train_batch_end(*arguments)
        self.move_teacher()
        self.model.classifier.weight.data.mul_(0.5)
        self.state_dict()

    def move_teacher(self):
        for own, of_student in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            own.data.lerp_(of_student.data * 0.9, 0.5)


class Assigning(Distilling):
    def move_teacher(self):
        matrix = self.teacher.bert.encoder.layer[0].output.dense.weight
        matrix.data = matrix.data * 0.9


class AllPassesFirst(Classifier):
    def loss_terms(self, batch):
        return list(super().loss_terms(batch))


class Adversarial(Classifier):
    def measure(self, batch):
        values = {"loss": self.model(batch["input_ids"]).logits[:, 0]}
        if self.training and self.global_step == 1:
            torch.autograd.grad(values["loss"].sum(), self.model.get_input_embeddings().weight, retain_graph=True)
        return values


@pytest.mark.parametrize("objective", ["Classifier", "Distilling", "AllPassesFirst"])
def test_an_objective_of_a_users(objective, compare, settings_of):
    own = [f"model._target_={__name__}.{objective}", "optimizer.weight_decay=0.1", "data.sampler.batch_size=3"]
    own += ["trainer.val_check_interval=1", "callbacks.checkpoint.every_n_steps=1"]
    compare(*settings_of("bert_corpus"), *own)
    torch.testing.assert_close(torch.load("sharded/export/rare.pt"), torch.load("one/export/rare.pt"))


def test_an_optimiser_that_cannot_take_shards_is_refused(sharded, settings_of):
    named = [*settings_of("bert_corpus"), "optimizer=named", "optimizer.name=torch.optim.Adafactor"]
    assert "Adafactor cannot update sharded weights" in sharded(*named, status=2)


@pytest.mark.parametrize(("objective", "message"), [("Adversarial", "only the terms"), ("Assigning", "in place")])
def test_what_sharding_cannot_follow_is_refused(objective, message, sharded, settings_of):
    assert message in sharded(*settings_of("bert_corpus"), f"model._target_={__name__}.{objective}", status=2)


def with_own_trainers(settings):
    """Runs on each rank."""
    data = ldata.from_config("instruct", settings)
    name = data.tokenizer.name

    def trainer(**options):
        return quiet_trainer(strategy=ldata.ShardedStrategy(), devices=2, val_check_interval=1, **options)

    best = ModelCheckpoint("own", "best", monitor="val/loss", mode="max")  # which is the first
    first = trainer(max_steps=2, callbacks=[best])
    with first.init_module():
        objective = ldata.InstructObjective(
            name, data, lora=ldata.LoRA(), lr=0.05, optimizer=ldata.AdamW(0, "constant")
        )
    first.fit(objective, data)
    [last] = first.validate(objective, data, verbose=False)
    [restored] = first.validate(objective, data, ckpt_path="best", verbose=False)
    assert restored["val/loss"] == pytest.approx(float(best.best_model_score), abs=1e-5)
    with pytest.raises(ldata.UserError, match="whole_model"):
        objective.export("export")
    with pytest.raises(ldata.UserError, match="would replace the folder"):
        first.save_checkpoint("data")

    second = trainer(max_steps=2)
    second.fit(objective, data, ckpt_path="own/best.ckpt")
    assert second.validate(objective, data, verbose=False) == [pytest.approx(last, rel=1e-5)]

    replicated = quiet_trainer(strategy="ddp", devices=2, plugins=[ldata.DirectCheckpointIO()])
    whole = ldata.InstructObjective(name, data, lora=ldata.LoRA())
    assert replicated.validate(whole, data, "own/best.ckpt", verbose=False) == [pytest.approx(restored, rel=1e-5)]


def test_trainers_of_a_users(settings_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = [setting for setting in settings_of("instruct") if setting.startswith(("data", "model.name"))]
    with Job(with_own_trainers, [settings] * 2, tmp_path / "log") as job:
        assert job.statuses() == [0, 0], (tmp_path / "log").read_text()


def run_the_docs_sample(settings):
    names = {}
    exec(FILES["train_sharded.py"], names)
    data = ldata.from_config("instruct", settings)
    names["train"](data.tokenizer.name, data)


def test_the_docs_sample_exports_a_trained_model(settings_of, tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = [setting for setting in settings_of("instruct") if setting.startswith(("data", "model.name"))]
    with Job(run_the_docs_sample, [settings], tmp_path / "log") as job:
        assert job.statuses() == [0], (tmp_path / "log").read_text()
    trained, base = exported_weights("export"), exported_weights(tiny_model("chat", head=True, layers=2))
    assert not any(torch.equal(trained[name], weight) for name, weight in base.items())
