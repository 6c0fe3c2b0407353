"""Fixed shapes: what a model provides so that its whole pass can be one CUDA graph.

A graph replays the kernels that it recorded, on the same addresses, and runs no Python. So all that
differs between two batches, such as lengths, masks, indices and the layers that layerdrop skips,
must reach the loss function as the values of tensors, and those must come in few shapes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.runtime.fast_paths import FastPath

FIXED_SHAPES = FastPath("fixed shapes")

FixShapes = Callable[[Any, Any], Any]
"""``fixed_shapes(model, batch)`` gives what the loss function takes in the batch's place.

The batch's tensors are on the device. The result is any nesting of containers and dataclasses. Its
tensors may be on the host or on the device, and its other leaves are constants: each combination of
shapes and constants gets a graph of its own. It may draw from Python's and NumPy's generators.
"""


class FixedBatch(NamedTuple):
    """What ``fixed_shapes`` returns if the pass multiplies some modules' results by zero."""

    inputs: Any
    """What the loss function takes."""
    unused: Sequence[nn.Module] = ()
    """Those modules. They get no gradient, since a zero gradient would move their weights."""

    def unused_parameters(self) -> set[Tensor]:
        """Return the parameters of the unused modules."""
        return {parameter for module in self.unused for parameter in module.parameters()}


def pad_to(tensor: Tensor, *sizes: int, value: float = 0) -> Tensor:
    """Pad the ends of a tensor's first dimensions to ``sizes``, in one operator call."""
    amounts = [(0, size - present) for size, present in zip(sizes, tensor.shape, strict=False)]
    amounts += [(0, 0)] * (tensor.ndim - len(sizes))
    last_dimension_first = [amount for pair in reversed(amounts) for amount in pair]
    if not any(last_dimension_first):
        return tensor
    return F.pad(tensor, last_dimension_first, value=value)
