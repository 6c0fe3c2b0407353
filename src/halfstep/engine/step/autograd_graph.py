"""Reading from an autograd graph which parameters a result depends on."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from halfstep.engine.step import half_weights

_REENTRANT_CHECKPOINT = "CheckpointFunctionBackward"


def leaves_of(results: Iterable[Tensor]) -> set[Tensor] | None:
    """Return the tensors that a backward pass from the results would give a gradient.

    ``None`` if the graph does not show them all: a block that is checkpointed with
    ``use_reentrant=True`` joins it only during the backward pass.
    """
    leaves = set()
    edges: list[tuple[Any, int]] = []
    for result in results:
        if result.is_leaf and result.requires_grad:
            leaves.add(result)
        edges.append((result.grad_fn, result.output_nr))

    visited = set()
    while edges:
        node, output_number = edges.pop()
        if node is None or node in visited:
            continue
        master_weights = half_weights.weights_cast_by(node)
        if master_weights:
            leaves.add(master_weights[output_number])
            continue
        if type(node).__name__ == _REENTRANT_CHECKPOINT:
            return None
        visited.add(node)
        if type(node).__name__ == "AccumulateGrad":
            leaves.add(node.variable)
        edges += node.next_functions
    return leaves
