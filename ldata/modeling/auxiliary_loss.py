"""Finds what a model's own loss adds to the cross-entropy, and computes that for a global batch in micro-batches."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from ldata.common.errors import UserError
from ldata.common.replicas import Replicas
from ldata.modeling.auxiliary_terms import (
    Balance,
    BalanceInRows,
    LogitZLoss,
    Pass,
    RestOfOwnLoss,
    RouterZLoss,
    Term,
    Totals,
)
from ldata.modeling.devices import to_device
from ldata.modeling.probes import MODEL_ERRORS, probe
from ldata.modeling.routers import routed_stacks, taking_router_logits
from ldata.text.masking import IGNORED


class AuxiliaryLoss:
    """The sum of a model's auxiliary terms.

    Attributes:
        needs_all_logits: Whether the model must compute logits at tokens without a label too.
        runs_own_loss: Whether the model gets labels. Its loss may then join neighbouring tokens, so rows must not lie
            end to end.
    """

    def __init__(self, model: Any, terms: Sequence[Term]) -> None:
        self._model = model
        self._terms = terms
        self._stacks = routed_stacks(model)
        self._balance = next((term for term in terms if isinstance(term, Balance)), None)
        self._rest = next((term for term in terms if isinstance(term, RestOfOwnLoss)), None)
        self.needs_all_logits = any(term.needs_all_logits for term in terms)
        self.runs_own_loss = self._rest is not None

    def beside(
        self, run: Callable[[int], Tensor], route: Callable[[int], Any], passes: Sequence[Pass], replicas: Replicas
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the result of `run` for each micro-batch, with its share of the global batch's auxiliary loss.

        A balancing loss must know the choices of the whole batch before any backward pass, so all micro-batches but
        the first are routed once beforehand, without a graph. Every replica makes one collective call.

        Args:
            run: Runs the model once on the micro-batch of that index, and returns its other losses.
            route: Does the same for the routers' sake alone.
            passes: For each micro-batch, a `Pass` that has yet to be run, on the host.
        """
        seeds = torch.randint(2**62, (len(passes),)).tolist()

        def watched(function: Callable[[int], Any], index: int) -> tuple[Any, Pass]:
            torch.manual_seed(seeds[index])  # both passes must drop out the same units
            with self._watching(passes[index]) as seen:
                return function(index), seen

        choices = []
        if self._balance:
            with torch.no_grad():
                choices = [self._balance.count_choices(watched(route, index)[1]) for index in range(1, len(passes))]
            torch.clear_autocast_cache()  # weights cast without a graph would get no gradient in the second pass
        for index in range(len(passes)):
            losses, seen = watched(run, index)
            if index == 0:
                if self._balance:
                    choices.append(self._balance.count_choices(seen))
                totals = self._totals(passes, choices, replicas)
            share = torch.stack([term.share(seen, totals) for term in self._terms]).sum()
            del seen  # or its logits would stay until the next pass has made its own
            yield losses, share

    @contextmanager
    def _watching(self, planned: Pass) -> Iterator[Pass]:
        """Yields a copy of the pass on the device, and fills it in when the model runs."""
        seen = Pass(*to_device((planned.is_counted, planned.labels), self._model.device))

        def add_labels(module: nn.Module, arguments: Any, inputs: dict[str, Any]) -> Any:
            assert self._rest is not None
            return arguments, inputs | {"labels": _own_labels(seen.labels, self._rest.shifts_labels)}

        def keep_output(module: nn.Module, arguments: Any, output: Any) -> None:
            seen.output = output

        with ExitStack() as hooks:
            seen.router_logits = hooks.enter_context(taking_router_logits(self._stacks))
            hooks.enter_context(self._model.register_forward_hook(keep_output))
            if self._rest:
                hooks.enter_context(self._model.register_forward_pre_hook(add_labels, with_kwargs=True))
            yield seen

    def _totals(self, passes: Sequence[Pass], choices: Sequence[Tensor], replicas: Replicas) -> Totals:
        counts = [
            [each.is_counted[-1].any(dim=1).sum(), (each.labels != IGNORED).sum(), *map(torch.sum, each.is_counted)]
            for each in passes
        ]
        sums = to_device(torch.tensor(counts).sum(dim=0).float(), self._model.device)
        size = len(sums)
        if choices:
            sums = torch.cat([sums, torch.stack(list(choices)).sum(dim=0).flatten()])
        sums = replicas.sum(sums)
        sizes = sums[:size].clamp(min=1)
        return Totals(sizes[0], sizes[1], sizes[2:], sums[size:].view_as(choices[0]) if choices else None)


def find_auxiliary_loss(
    model: Any, inputs: Mapping[str, Any], labels: Tensor, *, is_causal: bool = False
) -> AuxiliaryLoss | None:
    """Compares the model's own loss with the cross-entropy, and returns what makes up the difference, if there is any.

    Raises a `UserError` if that difference is of a kind that would depend on how a batch is cut.

    Args:
        inputs: The model's inputs for two rows without padding.
        labels: Each where it is predicted, and more of them in one row than in the other.
        is_causal: Whether the model may want its labels unshifted. Most do, but the decoders of BART's kind do not.
    """
    try:
        shifts_labels = is_causal and _shifts_labels(model, inputs, labels)
        inputs = {**inputs, "labels": _own_labels(labels, shifts_labels)}
        own = probe(model, inputs)
        own_loss = float(own.loss)
    except torch.OutOfMemoryError:
        raise
    except MODEL_ERRORS:  # it has no loss of its own to differ from
        return None
    if math.isnan(own_loss):
        return None

    terms = _declared_terms(model, own)
    auxiliary = AuxiliaryLoss(model, terms) if terms else None
    added = _on_example(auxiliary, model, inputs, labels) if auxiliary else 0.0
    tolerance = max(1e-5, 2 * torch.finfo(own.loss.dtype).eps) * own_loss + 8 * torch.finfo(model.dtype).eps * added
    logits, targets = own.logits.flatten(0, 1), labels.flatten().to(model.device)
    # Some models compute their cross-entropy in float32, and some in the type of their weights.
    if any(
        abs(cross_entropy(each, targets).item() + added - own_loss) <= tolerance for each in (logits.float(), logits)
    ):
        return auxiliary
    if not terms and _is_mean_over_labels(model, inputs, labels, own_loss):
        return AuxiliaryLoss(model, [RestOfOwnLoss(shifts_labels)])
    fix = "Set output_router_logits to false in its config" if routed_stacks(model) else "Choose another family"
    raise UserError(
        f"model.name: the loss of {type(model).__name__} is not the cross-entropy of its labels, and would depend on "
        f"how a batch is divided among micro-batches and ranks. {fix}."
    )


def _declared_terms(model: Any, output: Any) -> list[Term]:
    """Returns the terms that the model's output and coefficients speak of, under the names that transformers uses."""

    def setting(*names: str) -> Any:
        owners = (model, model.config.get_text_config(), model.config)
        return next((getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)), None)

    def has(name: str) -> bool:
        return isinstance(getattr(output, name, None), Tensor)

    terms: list[Term] = []
    balancing = setting("router_aux_loss_coef", "aux_loss_coef")
    if has("decoder_z_loss"):
        terms += [BalanceInRows(balancing or 0), RouterZLoss(setting("router_z_loss_coef") or 0)]
    elif balancing and (has("aux_loss") or has("decoder_aux_loss")):
        terms.append(Balance(balancing, setting("num_experts_per_tok") or 2))
    if coefficient := setting("z_loss_coefficient"):
        terms.append(LogitZLoss(coefficient))
    return terms


def _on_example(auxiliary: AuxiliaryLoss, model: Any, inputs: Mapping[str, Any], labels: Tensor) -> float:
    """Returns ldata's auxiliary loss for rows without padding, or NaN if the routers' logits are of another form."""
    stacks = ("input_ids", "decoder_input_ids")
    example = Pass([torch.ones_like(inputs[name], dtype=torch.bool) for name in stacks if name in inputs], labels)
    device = model.device
    # As in training, the model gets no labels. With them, it may try to add up the router logits that were taken away.
    inputs = {name: value for name, value in inputs.items() if name != "labels"}

    def run(index: int) -> Tensor:
        return probe(model, inputs).logits

    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            [(_, share)] = auxiliary.beside(run, run, [example], Replicas())
    except torch.OutOfMemoryError:
        raise
    except MODEL_ERRORS:
        return math.nan
    return float(share)


def _own_labels(labels: Tensor, shifts_labels: bool) -> Tensor:
    return pad(labels[:, :-1], (1, 0), value=IGNORED) if shifts_labels else labels


def _shifts_labels(model: Any, inputs: Mapping[str, Any], labels: Tensor) -> bool:
    """Returns whether the model's loss passes over a label at the first token, which nothing before it predicts."""
    only_first = torch.full_like(labels, IGNORED)
    only_first[:, 0] = labels.max()
    return bool(probe(model, {**inputs, "labels": only_first}).loss.isnan())  # as a mean over no labels is


def _is_mean_over_labels(model: Any, inputs: Mapping[str, Any], labels: Tensor, own_loss: float) -> bool:
    counts = (labels != IGNORED).sum(dim=1).tolist()
    total = 0.0
    for row, count in enumerate(counts):
        alone = {name: value[[row]] if isinstance(value, Tensor) else value for name, value in inputs.items()}
        total += count * float(probe(model, alone).loss)
    return abs(total / sum(counts) - own_loss) <= max(1e-5, 2 * torch.finfo(model.dtype).eps) * own_loss
