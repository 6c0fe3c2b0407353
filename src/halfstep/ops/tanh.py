"""The tanh of the recurrences, which run without autograd. Its reference is ``torch.tanh``."""

import torch
from torch import Tensor

from halfstep.runtime.system.hardware import processor

_BY_SIGMOID_FROM_ELEMENTS = 1 << 12
_MINUS_ONE = torch.tensor(-1.0, device="cpu")


def tanh(x: Tensor, out: Tensor | None = None) -> Tensor:
    """Compute ``tanh(x)``, into ``out`` if that is given.

    PyTorch takes its tanh from MKL, where on an AMD processor it costs 4 to 9 times a sigmoid. So
    there it is ``2 sigmoid(2x) - 1``, which is off by at most 2e-7.
    """
    is_large = x.is_cpu and x.dtype == torch.float32 and x.numel() >= _BY_SIGMOID_FROM_ELEMENTS
    if not (is_large and "AMD" in processor().name):
        return torch.tanh(x, out=out)
    out = torch.add(x, x, out=out).sigmoid_()
    return torch.add(_MINUS_ONE, out, alpha=2, out=out)
