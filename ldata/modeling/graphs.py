"""Reads off autograd's graph what a result depends on, without a backward pass."""

from typing import Any

from torch import Tensor


def nodes_below(result: Tensor) -> set[Any]:
    """Returns the nodes that a backward pass from the result would run."""
    visited = set()
    to_visit: list[Any] = [result.grad_fn]
    while to_visit:
        node = to_visit.pop()
        if node is not None and node not in visited:
            visited.add(node)
            to_visit += [earlier for earlier, _ in node.next_functions]
    return visited


def weights_below(result: Tensor) -> set[Tensor]:
    """Returns the weights that would get a gradient."""
    return {node.variable for node in nodes_below(result) if hasattr(node, "variable")}
