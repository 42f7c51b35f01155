"""The base of every objective: one batch is one optimiser step, whatever the ranks and micro-batches."""

import logging
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ldata.common import resume
from ldata.common.errors import UserError, check_flag, check_int, check_number, warn
from ldata.common.files import digest_of
from ldata.common.randomness import derive_key
from ldata.datamodule.base import DataModule
from ldata.modeling import memory
from ldata.modeling.adapters import Adapter, LoRA
from ldata.modeling.devices import HostBatch, to_device
from ldata.modeling.distributed import summed
from ldata.modeling.length_groups import TokenCount
from ldata.objectives.optimizers import AdamW, Optimizer
from ldata.objectives.strategies import allow_unused_weights, check_strategy

log = logging.getLogger(__name__)

Batch = Mapping[str, Any]
_MOST_SOURCES_LOGGED = 100
_LONGEST_GPU_PROBE = 8192
_TRIAL_LENGTH = 4


class Objective(LightningModule, ABC):
    """Runs a recipe's loss in micro-batches, and sums its metrics exactly over ranks.

    Args:
        data: Its seed also decides dropout, anew for each step and rank, so that a resumed run repeats it.
        lr: The peak learning rate.
        optimizer: By default `AdamW()`.
        micro_batch_tokens: The most tokens, padding included, whose activations a rank holds at once. "auto" measures
            what fits the device. It changes memory and time, not the loss or its gradient.
        dropout: Replaces every dropout rate of the model.
        lora: Trains an adapter in place of the model's weights.
        gradient_checkpointing: Computes each layer's activations again in the backward pass, rather than keeping them.
        compile: Applies `torch.compile` to each layer.
    """

    _splits_freely: ClassVar[bool] = True
    """Whether micro-batches cost no second forward pass."""
    _longest_cpu_probe: ClassVar[int] = 2048

    def __init__(
        self,
        data: DataModule,
        *,
        lr: float,
        optimizer: Optimizer | None = None,
        micro_batch_tokens: int | str = "auto",
        dropout: float | None = None,
        lora: LoRA | None = None,
        gradient_checkpointing: bool = False,
        compile: bool = False,
    ) -> None:
        super().__init__()
        check_number("model.lr", lr)
        if micro_batch_tokens != "auto":
            check_int("model.micro_batch_tokens, unless auto,", micro_batch_tokens)
        check_flag("model.gradient_checkpointing", gradient_checkpointing)
        check_flag("model.compile", compile)
        if compile and gradient_checkpointing:
            raise UserError("model.compile would compile nothing under model.gradient_checkpointing. Turn one off.")
        self._compiles = compile
        self._layers: list[GradientCheckpointingLayer] = []
        self._memory: memory.MemoryEstimate | None = None
        if not isinstance(lora, LoRA | None):
            raise UserError(
                f"model.lora is {lora!r}. Turn it on with +model/lora=default, and set model.lora.rank and so on."
            )
        self._data = data
        self.dropout = dropout
        self.lora = lora
        self.gradient_checkpointing = gradient_checkpointing
        self._weights_dtype = lora.frozen_dtype if lora else "float32"
        self._adapter: Adapter | None = None
        self._frozen_digest: str | None = None
        self.predictions: list[dict[str, Any]] = []
        self._sources: list[str] = []
        self._rows_seen = torch.zeros(0, dtype=torch.int64)  # of each source
        self._rows_seen_before: Mapping[str, int] = {}
        self._tokens = TokenCount()  # in training
        self.lr = lr
        self.optimizer = optimizer or AdamW()
        self.micro_batch_tokens = micro_batch_tokens if isinstance(micro_batch_tokens, int) else None

    @abstractmethod
    def loss_terms(self, batch: Batch) -> Iterator[tuple[Tensor, bool]]:
        """Yields (term, is_last) for each micro-batch; the terms of all micro-batches and ranks add up to the loss.

        Each term is back-propagated before the next is computed, so only one graph is alive at a time. Ranks may
        yield different numbers of terms, but each must yield a last one that depends on every trained parameter.
        """

    @abstractmethod
    def evaluate(self, batch: Batch) -> Mapping[str, tuple[Tensor, Tensor]]:
        """The (sum, count) over this rank's real rows, for some of `metric_names`."""

    @abstractmethod
    def metric_names(self) -> Sequence[str]:
        """The same on all ranks, whichever rows they see."""

    @abstractmethod
    def export(self, folder: str | os.PathLike[str]) -> None:
        """Writes a Hugging Face model folder with all that inference needs."""

    @abstractmethod
    def _trial_pass(self, rows: int, length: int) -> tuple[Tensor, int]:
        """Runs made-up rows. Returns a number that depends on the weights as a loss does, and the rows' tokens."""

    @abstractmethod
    def _longest_text(self) -> int:
        """Returns the most tokens that a text may have."""

    @abstractmethod
    def _describe_attention(self) -> str:
        """Says for the run's summary how the model attends, and why."""

    def probe(self, rows: int) -> int:
        """Runs the model on that many made-up long rows, to measure its memory. Returns their tokens."""
        longest = self._longest_cpu_probe if self.device.type == "cpu" else _LONGEST_GPU_PROBE
        return self._trial_pass(rows, min(self._longest_text(), longest))[1]

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """Metrics that follow from the means of `metric_names`."""
        return {}

    def derived_names(self) -> Sequence[str]:
        """Of the `derived_metrics` of a validation."""
        return ()

    def run_settings(self) -> dict[str, Any]:
        """What a resumed run must keep. A checkpoint would otherwise overrule some of it without a word."""
        return {
            "model.lr": self.lr,
            "model.name (shapes of its weights)": digest_of({k: v.shape for k, v in self.state_dict().items()})[:16],
            "model.dropout": self.dropout,
            **resume.settings_of("optimizer", self.optimizer),
            **resume.settings_of("model.lora", self.lora),
            "model.name (frozen weights)": self._frozen_digest,
        }

    def _adapt(self, model: Any, new_tokens: Sequence[int] = ()) -> None:
        """Applies `lora`, `gradient_checkpointing` and `compile` to the recipe's Hugging Face model, in place."""
        if self.lora:
            self._adapter = Adapter(model, self.lora, new_tokens)
            # Now, before a trainer changes their precision.
            self._frozen_digest = digest_of([weight.flatten()[-16:].tolist() for weight in self._frozen().values()])[
                :16
            ]
        if self.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise UserError(
                    f"model.gradient_checkpointing: {type(model).__name__} does not support it. Set it to false."
                )
            # Later versions of transformers warn of the older name, and earlier ones have no other.
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        self._layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        if self._compiles and not self._layers:
            raise UserError(f"model.compile: {type(model).__name__} does not mark its layers. Set it to false.")

    def _save_model(self, model: Any, folder: Path) -> None:
        if self._adapter:
            self._adapter.export(folder)
        else:
            model.save_pretrained(folder)

    def _frozen(self) -> dict[str, Tensor]:
        """Under LoRA, the weights that checkpoints leave out, since `model.name` has them."""
        weights = self.named_parameters(remove_duplicate=False) if self.lora else ()
        return {name: weight.data for name, weight in weights if not weight.requires_grad}

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        """A batch stays on the host, where it is cut into micro-batches."""
        return HostBatch(batch)

    def _to_device(self, part: Any) -> Any:
        return to_device(part, self.device)

    @property
    def _counted(self) -> TokenCount | None:
        return self._tokens if self.training else None

    def _summed(self, tensor: Tensor) -> Tensor:
        """Over the trainer's ranks, on the device."""
        return summed(self._to_device(tensor)) if self._trainer else self._to_device(tensor)

    def _step_figures(self) -> Mapping[str, Tensor]:
        """To log beside the loss: this rank's parts of sums over all."""
        return {}

    def _count_rows(self, batch: Batch) -> Tensor:
        return (batch["row_ids"] >= 0).sum()

    def check_trainer(self, trainer: Trainer) -> None:
        """Refuses settings of the trainer that would change the result."""
        check_strategy(trainer.strategy)
        if (factor := trainer.accumulate_grad_batches) != 1:
            raise UserError(
                f"trainer.accumulate_grad_batches={factor} is not used, because one batch is one optimiser step. "
                f"Set data.sampler.batch_size={self._data.sampler.batch_size * factor} instead: the batch then runs in "
                "micro-batches that fit memory (model.micro_batch_tokens)."
            )

    def setup(self, stage: str) -> None:
        warnings.filterwarnings("ignore", "You have overridden `transfer_batch_to_device` in `LightningModule`")
        if self.trainer.strategy.root_device.type == "cuda":
            # cuDNN's attention makes a plan for each new shape, which takes longer than a step does.
            torch.backends.cuda.enable_cudnn_sdp(False)
        if stage != "fit":
            return
        self.check_trainer(self.trainer)
        if self.trainer.precision in ("bf16-true", "16-true"):
            warn(
                f"trainer.precision={self.trainer.precision} keeps the weights in half precision, where most updates "
                "are too small to change them. Use bf16-mixed, and for LoRA model.lora.frozen_dtype=bfloat16."
            )
        allow_unused_weights(self.trainer.strategy, self, self._trial_loss)

    def _trial_loss(self) -> Tensor:
        # Lightning is about to do the same with the weights.
        self.trainer.precision_plugin.convert_module(self).to(self.trainer.strategy.root_device)
        with self.trainer.precision_plugin.forward_context():
            return self._trial_pass(1, min(self._longest_text(), _TRIAL_LENGTH))[0]

    def on_fit_start(self) -> None:
        with self.trainer.precision_plugin.forward_context():
            self._prepare_steps()

    def _prepare_steps(self) -> None:
        """Sizes the micro-batches and compiles, once the model has its device and precision."""
        if self._memory is not None:
            return
        is_auto = self.micro_batch_tokens is None
        # On a CPU the measurement takes a while, so it is made only to choose.
        activations = self._measure_activations() if is_auto or self.device.type != "cpu" else memory.Activations()
        fixed = memory.fixed_bytes(
            self,
            self.optimizer._states_per_weight,
            is_ddp=isinstance(self.trainer.strategy, DDPStrategy),
            loss_buffers=self._loss_buffer_bytes(),
        )
        capacity = memory.capacity_of(self.device, self.trainer.num_devices)
        estimate = memory.MemoryEstimate(self.device, capacity, fixed, activations)
        tokens = self.micro_batch_tokens or self._choose_micro_batch_tokens(estimate)
        estimate.check(self._longest_text(), tokens, self._ways_to_save_memory())
        self._memory, self.micro_batch_tokens = estimate, tokens
        if self.device.type != "cpu":
            log.info("Memory: a step holds up to %s", estimate.describe(tokens))
        if self._compiles:  # only now, after all that has probed the model
            self._compile()

    def _compile(self) -> None:
        for layer in self._layers:
            layer.compile(dynamic=True)

    def _measure_activations(self) -> memory.Activations:
        kept = memory.measure_activations(self, self.probe)
        recomputed = [layer for layer in self._layers if layer.gradient_checkpointing]
        if not recomputed:
            return kept
        # The backward pass holds the layer that it computes again, and about as much for that layer's gradients.
        for layer in recomputed:
            layer.gradient_checkpointing = False
        whole = memory.measure_activations(self, self.probe)
        for layer in recomputed:
            layer.gradient_checkpointing = True
        share = 2 / max(len(recomputed), 2)
        return kept._replace(
            per_pass=kept.per_pass + int(share * max(whole.per_pass - kept.per_pass, 0)),
            per_token=kept.per_token + share * max(whole.per_token - kept.per_token, 0),
            read_per_token=2 * kept.read_per_token,
        )

    def _choose_micro_batch_tokens(self, estimate: memory.MemoryEstimate) -> int:
        if self.device.type == "cpu" and self._splits_freely:
            return min(estimate.tokens_that_fit(), memory.tokens_worth_a_cpu_pass(self, estimate.activations))
        return estimate.tokens_that_fit()

    def _loss_buffer_bytes(self) -> int:
        """What the loss holds for a moment, whatever the micro-batch's size."""
        return 0

    def _ways_to_save_memory(self) -> str:
        """Names the settings that would lower this run's memory, and that it does not use yet."""
        ways = []
        if self._trainer is not None and self.trainer.precision == "32-true":
            ways.append("trainer.precision=bf16-mixed")
        if not self.gradient_checkpointing:
            ways.append("model.gradient_checkpointing=true")
        if self.lora is None:
            ways.append("model/lora=default")
        if self._weights_dtype == "float32":
            ways.append("model.lora.frozen_dtype=bfloat16")
        ways.append("shorter texts")
        return f"To save memory, use {', '.join(ways)} or a smaller model."

    def configure_optimizers(self) -> Any:
        optimizer, scheduler = self.optimizer.build(self, self.lr, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_start(self) -> None:
        self._sources = list(dict.fromkeys(task.source for task in self._data._division.read_by("train")))
        self._rows_seen = torch.tensor(
            [self._rows_seen_before.get(name, 0) for name in self._sources], device=self.device
        )
        self._apply_schedule()  # a checkpoint's own rate is 0 at the end of a run that is now extended

    def _apply_schedule(self) -> None:
        scheduler: Any = self.lr_schedulers()
        for group, factor in zip(scheduler.optimizer.param_groups, scheduler.lr_lambdas, strict=True):
            group["lr"] = self.lr * factor(scheduler.last_epoch)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self._prepare_steps()  # for a subclass that has replaced `on_fit_start`
        torch.manual_seed(derive_key(self._data.seed, "dropout", self.global_step, self.global_rank))
        optimizer = self.trainer.optimizers[0]
        optimizer.zero_grad()
        earlier: Tensor | float = 0.0
        for term, is_last in self.loss_terms(batch):
            term = term * self.trainer.world_size  # DDP averages gradients, and these must add up
            if is_last:
                break
            # DDP arms its reducer only when this step returns, so these gradients collect locally at no cost, and
            # Lightning's backward pass over the last term synchronises the sum.
            with torch.autocast(self.device.type, enabled=False):
                self.trainer.strategy.backward(term, optimizer)
            earlier = earlier + term.detach()
        self.log(
            "train/lr",
            self._to_device(torch.tensor(optimizer.param_groups[0]["lr"], dtype=torch.float32)),
            batch_size=1,
        )
        return term + earlier

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        # Not before the backward pass: until then, ranks may differ in which collective calls they have made.
        figures = {"loss": outputs["loss"] / self.trainer.world_size, **self._step_figures()}
        totals = self._summed(torch.stack([self._to_device(value).float() for value in figures.values()]))
        for name, total in zip(figures, totals, strict=True):
            self.log(f"train/{name}", total, batch_size=1)
        if self.trainer._logger_connector.should_update_logs or not batch_idx:  # `prog_bar` would read it in each step
            self.trainer.progress_bar_metrics["train/loss"] = float(totals[0])

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Logs each source's share of all rows so far."""
        if 1 < len(self._sources) <= _MOST_SOURCES_LOGGED:
            own = self._data._sources_at(self.global_step, self.global_rank, self.trainer.world_size)
            self._rows_seen = self._rows_seen + self._summed(torch.tensor([own[source] for source in self._sources]))
            for source, share in zip(self._sources, self._rows_seen / self._rows_seen.sum(), strict=True):
                self.log(f"train/mix/{source}", share, batch_size=1)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        """Lightning calls this after `training_step`, where it would wipe the earlier micro-batches' gradients."""

    def on_validation_epoch_start(self) -> None:
        self._metric_rows = {name: row for row, name in enumerate(self.metric_names())}
        dtype = torch.float32 if self.device.type == "mps" else torch.float64  # Apple GPUs have no float64
        self._totals = torch.zeros(len(self._metric_rows) + 1, 2, dtype=dtype, device=self.device)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._totals[-1] += self._count_rows(batch)
        self._add_to_totals(self.evaluate(batch))

    def _add_to_totals(self, metrics: Mapping[str, Sequence[Tensor]]) -> None:
        for name, sum_and_count in metrics.items():
            self._totals[self._metric_rows[name]] += torch.stack([part.to(self._totals) for part in sum_and_count])

    def on_validation_epoch_end(self) -> None:
        # One reduction of sums and counts. Lightning's own weighted mean is wrong when counts differ between ranks.
        *totals, (rows, _) = self.trainer.strategy.reduce(self._totals, reduce_op="sum").tolist()
        stage = "test" if self.trainer.testing else "val"
        means = {name: total / count for name, (total, count) in zip(self._metric_rows, totals, strict=True) if count}
        means |= self.derived_metrics(means)
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking and "loss" in means:
            self.optimizer.observe(self.lr_schedulers(), means["loss"])
            self._apply_schedule()
        for name, value in (means | ({"rows": rows} if rows else {})).items():
            # Equal on all ranks already; syncing with "max" changes nothing, and spares users Lightning's warning.
            on_bar = name in ("loss", "accuracy")
            self.log(f"{stage}/{name}", value, prog_bar=on_bar, sync_dist=True, reduce_fx="max")

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        seen = {name: count for name, count in zip(self._sources, self._rows_seen.tolist(), strict=True) if count}
        checkpoint[resume.OBJECTIVE_KEY] = resume.record(self.run_settings()) | {
            "rows_seen": seen or self._rows_seen_before
        }
        for name in self._frozen():
            del checkpoint["state_dict"][name]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is not None and self.trainer.state.fn == "fit" and resume.OBJECTIVE_KEY in checkpoint:
            resume.check_same(checkpoint[resume.OBJECTIVE_KEY], self.run_settings())
            self._rows_seen_before = checkpoint[resume.OBJECTIVE_KEY].get("rows_seen", {})
        checkpoint["state_dict"] = self._frozen() | checkpoint["state_dict"]
