"""Cross-entropy over a large vocabulary. The reference implementation is ``F.cross_entropy``."""

import torch.nn.functional as F
from torch import Tensor

from halfstep.ops.fusion import can_fuse
from halfstep.runtime.trees import widen

IGNORED = -100
"""The target of a row that does not count."""


def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Sum the losses of ``logits (rows, classes)`` for ``targets (rows,)``, in at least fp32."""
    if not can_fuse(logits):
        return F.cross_entropy(widen(logits), targets, ignore_index=IGNORED, reduction="sum")
    from halfstep.ops.cross_entropy_kernels import CrossEntropy

    losses: Tensor = CrossEntropy.apply(logits, targets)  # type: ignore[no-untyped-call]
    return losses.sum()
