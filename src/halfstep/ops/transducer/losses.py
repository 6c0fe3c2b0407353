"""The two losses: their arguments, and the choice of an implementation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.ops.lengths import Lengths
from halfstep.ops.transducer.joiner import Joiner
from halfstep.ops.transducer.reference import reference_losses
from halfstep.ops.transducer.topology import Topology


def rnnt_losses(
    encoded: Tensor,
    predicted: Tensor,
    joiner: Joiner,
    frames: Lengths,
    labels: Tensor,
    counts: Lengths,
    *,
    blank: int = 0,
) -> Tensor:
    """Compute each utterance's negative log-likelihood under RNN-T, as ``(batch,)`` in fp32.

    ``encoded`` is ``(batch, time, width)`` with ``frames`` real frames in each row. ``labels`` is
    ``(batch, units)`` with ``counts`` real units, and ``predicted`` is ``(batch, units + 1,
    width)``, whose position u has seen u labels. Padding may hold anything.

    A padding row, with no frames and no units, has a loss of 0. An utterance that has no path has
    an infinite loss. Both have a gradient of 0.
    """
    return _losses(encoded, predicted, joiner, frames, labels, counts, Topology(blank))


def tdt_losses(
    encoded: Tensor,
    predicted: Tensor,
    joiner: Joiner,
    frames: Lengths,
    labels: Tensor,
    counts: Lengths,
    *,
    durations: Sequence[int],
    blank: int = 0,
    sigma: float = 0.0,
) -> Tensor:
    """Do as ``rnnt_losses`` does for a token-and-duration transducer.

    The joiner's last outputs choose among ``durations``, in frames. ``sigma`` is subtracted from
    the log-probability of every token, the blank too.
    """
    topology = Topology(blank, tuple(durations), sigma)
    return _losses(encoded, predicted, joiner, frames, labels, counts, topology)


def _losses(
    encoded: Tensor,
    predicted: Tensor,
    joiner: Joiner,
    frames: Lengths,
    labels: Tensor,
    counts: Lengths,
    topology: Topology,
) -> Tensor:
    frames = torch.as_tensor(frames).tolist()
    counts = torch.as_tensor(counts).tolist()
    return reference_losses(encoded, predicted, joiner, frames, labels, counts, topology)
