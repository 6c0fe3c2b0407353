"""Layer norms, with the residual connection and dropout before them or an activation after them.

On a GPU each is one kernel, which also saves the cast before the next matmul.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.dropout import Activation
from halfstep.ops.fusion import can_fuse
from halfstep.runtime.autocast import autocast_dtype

_WIDEST = 4096


class Normed(NamedTuple):
    """What ``add_norm`` gives."""

    residual: Tensor
    """What the next branch is added to."""
    output: Tensor
    """The norm's output, for the next branch to read."""


def add_norm(
    norm: nn.LayerNorm,
    x: Tensor,
    branch: Tensor | None = None,
    *,
    dropout: nn.Dropout | None = None,
    scale: float = 1.0,
    reader: nn.Module | None = None,
    post_norm: bool = False,
) -> Normed:
    """Compute ``x + scale * dropout(branch)`` and its norm, for ``(..., width)``.

    The residual is that sum, or with ``post_norm`` its norm. ``reader`` is the module whose matmuls
    alone read the output, which may then come in autocast's dtype.
    """
    if (
        can_fuse(x, norm, dropout)
        and _fits(norm, x)
        and (branch is None or branch.shape == x.shape)
    ):
        return _fused(norm, x, branch, dropout, scale, reader=reader, post_norm=post_norm)
    if branch is not None:
        x = x.add(dropout(branch) if dropout else branch, alpha=scale)
    output = norm(x)
    return Normed(output if post_norm else x, output)


def layer_norm(
    norm: nn.LayerNorm,
    x: Tensor,
    *,
    activation: Activation | None = None,
    reader: nn.Module | None = None,
) -> Tensor:
    """Compute ``activation(norm(x))`` for ``(..., width)``, with ``reader`` as in ``add_norm``."""
    if can_fuse(x, norm) and _fits(norm, x):
        return _fused(norm, x, reader=reader, activation=activation).output
    output: Tensor = norm(x)
    return getattr(F, activation)(output) if activation else output


def _fits(norm: nn.LayerNorm, x: Tensor) -> bool:
    """Return whether the kernel does what this module would. A subclass may do anything."""
    if type(norm) is not nn.LayerNorm or norm.bias is None:
        return False
    return norm.normalized_shape == x.shape[-1:] and x.shape[-1] <= _WIDEST


def _fused(
    norm: nn.LayerNorm,
    x: Tensor,
    branch: Tensor | None = None,
    dropout: nn.Dropout | None = None,
    scale: float = 1.0,
    *,
    reader: nn.Module | None,
    post_norm: bool = False,
    activation: Activation | None = None,
) -> Normed:
    from halfstep.ops import dropout_kernels, norm_kernels

    wide_dtype = output_dtype = x.dtype if branch is None else torch.result_type(x, branch)
    half_dtype = autocast_dtype(x.device)
    if half_dtype is not None:
        wide_dtype = output_dtype = torch.float32
        # A pinned reader must get all the digits.
        if reader is not None and can_fuse(x, *reader.modules()):
            output_dtype = half_dtype
    needs_two_copies = post_norm and output_dtype != wide_dtype
    settings = norm_kernels.Settings(
        mask=dropout_kernels.draw_mask(None if branch is None else dropout, x.device),
        scale=float(scale),
        eps=norm.eps,
        activation=activation,
        output_dtype=output_dtype,
        wide_dtype=wide_dtype if needs_two_copies else None,
    )
    residual, output = norm_kernels.AddNorm.apply(x, branch, norm.weight, norm.bias, settings)  # type: ignore[no-untyped-call]
    return Normed(output if post_norm and not needs_two_copies else residual, output)
