"""Records the steps of an embedder's run, and repeats them with padded passes in float32."""

from contextlib import ExitStack
from pathlib import Path

import torch
from pytorch_lightning import Callback

import ldata
from ldata.runner.assembly import build_objective
from ldata.runner.config import build, compose
from tests import flash_stand_in

# With a rate of 0, every step starts from the weights that the reference has.
RECORDING = ["model.lr=0", "model.dropout=0", f"+callbacks.recorder={{_target_: {__name__}.Recorder}}"]


class Recorder(Callback):
    """Without a GPU, it also stands in for the flash kernels."""

    def __init__(self):
        self._stack, self._steps = ExitStack(), []
        if not torch.cuda.is_available():
            self._stack.enter_context(flash_stand_in.installed())

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self._gradient = _gradient(module)

    def on_train_batch_start(self, trainer, module, batch, index):
        if index:
            self._steps.append((float(trainer.callback_metrics["train/loss"]), self._gradient))

    def on_train_end(self, trainer, module):
        self.on_train_batch_start(trainer, module, None, True)
        if trainer.is_global_zero:
            torch.save(self._steps, Path(trainer.default_root_dir, "steps.pt"))
        self._stack.close()


def errors_against_padded(settings, output_dirs, device="cpu"):
    """Yields the relative errors of each step's loss and gradient: in each run, and last in a padded bf16 pass."""
    config = compose([*settings, "model.dropout=0"])
    data = build(config, "data")
    objective = build_objective(config, data, torch.device(device))
    objective.encoder.model.config._attn_implementation = "eager"
    runs = [torch.load(Path(folder, "steps.pt")) for folder in output_dirs]
    for step, results in enumerate(zip(*runs, strict=True)):
        batch = data.batch_at(step)
        loss, gradient = _padded(objective, batch, in_bf16=False)
        results = [*results, _padded(objective, batch, in_bf16=True)]
        yield [(abs(own / loss - 1), float((of_own - gradient).norm() / gradient.norm())) for own, of_own in results]


def _padded(objective: ldata.EmbedObjective, batch, in_bf16):
    def embed(inputs):
        ids, mask = (inputs[key].to(objective.device) for key in ("input_ids", "attention_mask"))
        with torch.autocast(objective.device.type, torch.bfloat16, enabled=in_bf16):
            hidden = objective.encoder.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((hidden.float() * mask[..., None]).sum(dim=1), dim=1)

    objective.zero_grad()
    embeddings = torch.cat([embed(batch["query"]), embed(batch["passage"])])
    total, _ = objective._EmbedObjective__score(batch, objective._EmbedObjective__present_passages(batch), embeddings)
    loss = total / batch["global_rows"]
    loss.backward()
    return loss.item(), _gradient(objective)


def _gradient(module):
    return torch.cat([weight.grad.flatten() for weight in module.parameters() if weight.grad is not None]).cpu()
