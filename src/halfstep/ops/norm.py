"""Layer norms, with the residual connection and dropout before them or an activation after them."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.dropout import Activation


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
    output: Tensor = norm(x)
    return getattr(F, activation)(output) if activation else output
