"""LF-MMI's loss and gradient from the Triton kernels of its numerator and its denominator."""

import functools

import torch
from torch import Tensor

from halfstep.ops import mmi_denominator_kernels as denominator
from halfstep.ops import mmi_numerator_kernels as numerator
from halfstep.ops.occupancy_kernels import LossWithOccupancies


def mmi_losses(
    log_probs: Tensor,
    frames: Tensor,
    phones: Tensor,
    neighbours: Tensor,
    bigram: Tensor,
    denominator_weight: float,
) -> Tensor:
    """Compute the losses of ``mmi.mmi_losses`` in fp32, from contiguous tensors on one device.

    A kernel cannot raise, so a length or a phone that is out of range gives a loss of NaN.
    """
    compute = functools.partial(
        _losses_and_occupancies, frames, phones, neighbours, bigram, denominator_weight
    )
    losses: Tensor = LossWithOccupancies.apply(log_probs, compute)  # type: ignore[no-untyped-call]
    return losses


def _losses_and_occupancies(
    frames: Tensor,
    phones: Tensor,
    neighbours: Tensor,
    bigram: Tensor,
    denominator_weight: float,
    log_probs: Tensor,
    wants_gradient: bool,
) -> tuple[Tensor, Tensor | None]:
    directions = 2 if wants_gradient else 1
    log_numerators, numerator_trellis = numerator.run_recursions(
        log_probs, frames, phones, neighbours, bigram, directions
    )
    log_denominators, denominator_trellis = denominator.run_recursions(
        log_probs, frames, bigram, directions
    )
    losses = torch.add(-log_numerators, log_denominators, alpha=denominator_weight)
    if not wants_gradient:
        return losses, None

    occupancies = denominator.weighted_occupancies(
        log_probs, frames, denominator_trellis, losses, weight=-denominator_weight
    )
    numerator.add_occupancies(
        occupancies, frames, phones, numerator_trellis, log_numerators, losses
    )
    return losses, occupancies
