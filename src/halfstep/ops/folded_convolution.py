"""A grouped, strided convolution with a long kernel, in a form that a CPU computes quickly.

oneDNN has no good kernel for 41 taps on a few channels. Folding four time steps into the channels
gives the same sums from 11 taps on four times the channels, in about a third of the time.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_FOLD = 4
_MIN_TAPS = 16


def pays(x: Tensor, kernel: Tensor, stride: int, groups: int) -> bool:
    """Tell whether an undilated convolution is one that ``convolve`` is quicker for."""
    taps = kernel.shape[2]
    return x.is_cpu and groups > 1 and stride in (2, _FOLD) and taps >= _MIN_TAPS and taps % 2 == 1


def convolve(x: Tensor, kernel: Tensor, bias: Tensor | None, stride: int, groups: int) -> Tensor:
    """Convolve ``(batch, channels, 1, time)`` with ``(outputs, channels / groups, taps)``.

    It is ``conv2d`` with a padding of half the taps, and likes its input channels last.
    """
    rows, _, _, length = x.shape
    phases = _FOLD // stride  # the outputs of each folded time step
    steps = x[:, :, 0].mT
    if length % _FOLD:
        steps = F.pad(steps, (0, 0, 0, -length % _FOLD))
    folded = _swap(steps.unflatten(1, (-1, _FOLD)).flatten(2), _FOLD, groups)

    folded_kernel = _folded_kernel(kernel, stride, groups)
    if bias is not None:
        bias = bias.view(groups, 1, -1).expand(-1, phases, -1).flatten()
    padding = (0, folded_kernel.shape[3] // 2)
    y = F.conv2d(folded[:, None].permute(0, 3, 1, 2), folded_kernel, bias, 1, padding, 1, groups)

    unfolded = _swap(y[:, :, 0].mT, groups, phases).reshape(rows, 1, -1, len(kernel))
    outputs = -(-length // stride)
    return unfolded[:, :, :outputs].permute(0, 3, 1, 2)


def _swap(x: Tensor, outer: int, inner: int) -> Tensor:
    """Reorder the channels of ``(batch, time, outer * inner * n)`` to ``inner * outer * n``."""
    return torch.unflatten(x, 2, (outer, inner, -1)).transpose(2, 3).flatten(2)


def _folded_kernel(kernel: Tensor, stride: int, groups: int) -> Tensor:
    """Give a copy of the kernel for each output of a folded time step, shifted to its place."""
    outputs, inputs, taps = kernel.shape
    reach = -(-(taps // 2) // _FOLD)
    width = (2 * reach + 1) * _FOLD
    first = reach * _FOLD - taps // 2
    by_group = kernel.view(groups, outputs // groups, inputs, taps)
    starts = range(first, first + _FOLD, stride)
    shifted = torch.stack([F.pad(by_group, (start, width - taps - start)) for start in starts], 1)
    # From (groups, phases, outputs, inputs, folded taps, fold), with the fold before the inputs.
    folded = torch.unflatten(shifted, 4, (-1, _FOLD)).permute(0, 1, 2, 5, 3, 4)
    return folded.reshape(-1, _FOLD * inputs, 1, width // _FOLD)
