"""Runs a Hugging Face model's vocabulary head at labelled positions only, whatever its architecture calls it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ldata.modeling.devices import tf32, to_device
from ldata.modeling.models import evaluating
from ldata.modeling.probes import MODEL_ERRORS
from ldata.modeling.routers import routed_stacks, taking_router_logits

Select = Callable[[Tensor], Tensor]


class Head:
    """Runs a model with hooks that pass only some of its hidden states from its body to its head.

    Args:
        body: The module after which to select. By default, that is done just before the vocabulary projection.
        example: Inputs for one row of at least three tokens, on which the hooks are compared with the model itself.
        keeps_all_logits: Leaves the hooks out, for a loss that needs logits at other tokens too.

    Attributes:
        keeps_all_logits: Whether the model computes all its logits, from which those at the labels are then taken.
            That takes more memory, and is also the way for any model in which the hooks change the result.
        projection: What turns `features` into logits. None where the model does more to its logits than project, as
            Gemma does, so that `features` must be the logits themselves.
    """

    def __init__(
        self, model: Any, example: Mapping[str, Any], body: nn.Module | None = None, *, keeps_all_logits: bool = False
    ) -> None:
        self.model = model
        self._body = body
        self._routed_stacks = routed_stacks(model)
        self.keeps_all_logits = keeps_all_logits
        self.projection: nn.Linear | None = None
        example = to_device(example, model.device)
        with torch.no_grad(), evaluating(model), tf32(model.device, False):
            if keeps_all_logits or not self._agrees_with_model(example):
                self.keeps_all_logits = True
            elif self._ends_with_its_projection(example):
                self.projection = model.get_output_embeddings()

    def features(self, inputs: Mapping[str, Any], select: Select) -> Tensor:
        """Returns [labels, width]: what `projection` turns into logits, or the logits if there is no `projection`.

        Args:
            select: Maps the last hidden states, [rows, length, width], to one for each label.
        """
        with taking_router_logits(self._routed_stacks):
            if not self.keeps_all_logits:
                return self._selected_before_head(inputs, select)
            length = inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
            return select(self.model(**inputs, return_dict=True).logits[:, :length])  # Perceiver's go on past the text

    def _selected_before_head(self, inputs: Mapping[str, Any], select: Select) -> Tensor:
        projection_inputs = []

        def after_body(module: nn.Module, arguments: Any, output: Any) -> None:
            output.last_hidden_state = select(output.last_hidden_state)[None]

        def before_projection(module: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            hidden = arguments[0]
            projection_inputs.append(select(hidden) if self._body is None else hidden[0])
            if self.projection is not None:  # the caller projects, so the model is left no position to project
                return projection_inputs[0][None, :0]
            return projection_inputs[0][None]

        with ExitStack() as hooks:
            if self._body is not None:
                hooks.enter_context(self._body.register_forward_hook(after_body))
            hooks.enter_context(self.model.get_output_embeddings().register_forward_pre_hook(before_projection))
            logits = self.model(**inputs, return_dict=True).logits[0]
        return logits if self.projection is None else projection_inputs[0]

    def _agrees_with_model(self, example: Mapping[str, Any]) -> bool:
        """Returns whether selecting two positions gives the logits that the model itself has there."""
        expected = self.model(**example).logits[0, 1:3].float()
        shape = example.get("decoder_input_ids", example["input_ids"]).shape
        try:
            # The view fails unless there is one state for each token.
            actual = self.features(example, lambda hidden: hidden.view(*shape, hidden.shape[-1])[0, 1:3]).float()
            tolerance = max(1e-3, 8 * torch.finfo(self.model.dtype).eps)
            return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=tolerance, atol=tolerance)
        except MODEL_ERRORS:
            return False

    def _ends_with_its_projection(self, example: Mapping[str, Any]) -> bool:
        """Returns whether the model's logits are those of a plain linear layer, with nothing done to them after it."""
        projection = self.model.get_output_embeddings()
        planted = 1000.0  # large enough for any cap to show
        with projection.register_forward_hook(lambda module, arguments, logits: torch.full_like(logits, planted)):
            is_unchanged = bool((self.model(**example).logits == planted).all())
        # A bias that is added afterwards may be zero now, and yet be trained.
        parent = next(module for module in self.model.modules() if projection in module.children())
        has_separate_bias = any(
            weight.requires_grad and weight is not projection.bias for weight in parent.parameters(recurse=False)
        )
        return type(projection) is nn.Linear and is_unchanged and not has_separate_bias
