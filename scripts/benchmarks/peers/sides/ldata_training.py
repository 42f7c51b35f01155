"""ldata's objectives under a Lightning `Trainer`, set up as the runner does it but without logs and checkpoints."""

from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from transformers import BertForMaskedLM, GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401  (imported once, before forks)

import ldata
from peers import inputs
from peers.clocks import EpochClock
from peers.job import CLIP, LEARNING_RATE, TEMPERATURE, Figures, Job
from peers.sides.ldata_data import prepared

_TRAINER = {
    "accelerator": "cpu",
    "precision": "32-true",
    "gradient_clip_val": CLIP,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "limit_val_batches": 0,
}


def embedder(job: Job) -> Figures:
    group = 1 + len(inputs.read(job.source)[0]["neg"])
    data, seconds = prepared(job, "embed_same_task", [f"data.train_group_size={group}"])
    # The peer's loss has no such mask.
    objective = build(ldata.EmbedObjective, job, data, temperature=TEMPERATURE, mask_false_negatives=False)
    return fit(job, objective, data) | {"prepare": seconds}


def masked_lm(job: Job, overrides: Sequence[str]) -> Figures:
    data, seconds = prepared(job, "bert_corpus", overrides)
    if job.check:  # the peer is checked on these masks
        batch = data.batch_at(0)
        rows = zip(batch["input_ids"], batch["labels"], batch["attention_mask"].bool(), strict=True)
        masked = [{"input_ids": ids[real].tolist(), "labels": labels[real].tolist()} for ids, labels, real in rows]
        inputs.write(masked, job.shared / "masked")
    return fit(job, build(ldata.MaskedLMObjective, job, data), data) | {"prepare": seconds}


def retromae(job: Job, overrides: Sequence[str]) -> Figures:
    data, seconds = prepared(job, "retromae", overrides)
    return fit(job, build(ldata.RetroMAEObjective, job, data), data) | {"prepare": seconds}


def instruct(job: Job) -> Figures:
    data, seconds = prepared(job, "instruct", [])
    return fit(job, build(ldata.InstructObjective, job, data), data) | {"prepare": seconds}


def build(objective: type[LightningModule], job: Job, data: ldata.DataModule, **options: Any) -> LightningModule:
    torch.manual_seed(0)
    return objective(job.model, data, lr=LEARNING_RATE, dropout=0.0 if job.check else None, **options)


def fit(job: Job, module: LightningModule, data: ldata.DataModule) -> Figures:
    if job.check:
        Trainer(max_steps=1, callbacks=[step := _Step()], **_TRAINER).fit(module, datamodule=data)
        return step.figures

    if not all(part.training for part in module.modules()):
        raise RuntimeError("The model is not in training mode, so it would skip the dropout that its peers pay for.")
    timer, own_hook = _Timer(), module.on_train_batch_start
    # Only this hook of the module can end an epoch early.
    module.on_train_batch_start = lambda batch, index: (
        -1 if index and timer.clock.is_warming_up else own_hook(batch, index)
    )
    Trainer(max_epochs=2, callbacks=[timer], **_TRAINER).fit(module, datamodule=data)
    if timer.rows != (wanted := len(inputs.read(job.source))):
        raise RuntimeError(f"The timed epoch had {timer.rows} rows of {wanted}.")
    return timer.clock.figures()


class _Timer(Callback):
    def __init__(self) -> None:
        self.clock, self.rows = EpochClock(), 0

    def on_train_epoch_start(self, *_: Any) -> None:
        self.rows = 0
        self.clock.start_epoch()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, _: int) -> None:
        self.rows += int((batch["row_ids"] >= 0).sum())
        self.clock.end_step()


class _Step(Callback):
    def __init__(self) -> None:
        self.figures: Figures = {}

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, _: Any) -> None:
        gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
        self.figures["gradient_norm"] = torch.nn.utils.get_total_norm(gradients).item()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        self.figures["loss"] = outputs["loss"].item()
