"""Takes the routers' logits from a mixture of experts whose config asks for them with `output_router_logits`.

Left with the model, they go into its own balancing loss, which fails on any attention mask but that of padded rows.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel


def routed_stacks(model: Any) -> list[nn.Module]:
    """Returns the parts of the model that may give router logits, such as its encoder. A dense model has none."""
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not any(getattr(part.config, "output_router_logits", False) for part in parts):
        return []
    return [part for part in parts if part is not model]


@contextmanager
def taking_router_logits(stacks: Sequence[nn.Module]) -> Iterator[list[Sequence[Tensor]]]:
    """Yields a list that gets the logits of each stack that runs, one tensor a layer. The model sees none of them."""
    taken = []

    def take(module: nn.Module, arguments: Any, output: Any) -> None:
        if getattr(output, "router_logits", None) is not None:
            taken.append(output.router_logits)
            output["router_logits"] = None

    with ExitStack() as hooks:
        for stack in stacks:
            hooks.enter_context(stack.register_forward_hook(take))
        yield taken
