"""The two losses: their arguments, and the choice of an implementation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.ops.lengths import Lengths, lengths_on
from halfstep.ops.transducer import cells, lattice
from halfstep.ops.transducer.joiner import ACTIVATIONS, Joiner
from halfstep.ops.transducer.topology import Topology
from halfstep.runtime.autocast import autocast_dtype
from halfstep.runtime.cuda.kernels import TRITON
from halfstep.runtime.cuda.transfer import send


def rnnt_losses(
    encoded: Tensor,
    predicted: Tensor,
    joiner: Joiner,
    frames: Lengths,
    labels: Tensor,
    counts: Lengths,
    *,
    blank: int = 0,
    monotonic: bool = False,
) -> Tensor:
    """Compute each utterance's negative log-likelihood under RNN-T, as ``(batch,)`` in fp32.

    ``encoded`` is ``(batch, time, width)`` with ``frames`` real frames in each row. ``labels`` is
    ``(batch, units)`` with ``counts`` real units, and ``predicted`` is ``(batch, units + 1,
    width)``, whose position u has seen u labels. Padding may hold anything. With ``monotonic``
    each frame emits exactly one label or one blank, which k2 calls the modified transducer.

    A padding row, with no frames and no units, has a loss of 0. An utterance that has no path has
    an infinite loss. Both have a gradient of 0. A NaN or an overflow makes the loss NaN.

    The joiner's matmuls run in autocast's dtype, or else in the weight's. All sums are in at least
    fp32. Only the Triton kernels can be part of a CUDA graph: without them it waits for the device.
    """
    topology = Topology(blank, is_monotonic=monotonic)
    return _losses(encoded, predicted, joiner, frames, labels, counts, topology)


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
    if not durations or min(durations) < 0 or max(durations) == 0:
        raise ValueError(
            f"TDT's durations are {list(durations)}, but none may be negative, "
            "and one must be positive."
        )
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
    _check_shapes(encoded, predicted, joiner, frames, labels, counts)
    classes = len(joiner.weight) - len(topology.durations)
    if not 0 <= topology.blank < classes:
        raise ValueError(f"The blank is {topology.blank}, which is not one of {classes} classes.")
    device = encoded.device
    is_double = joiner.weight.dtype == torch.float64
    if not is_double:
        joiner = joiner.to(autocast_dtype(device) or joiner.weight.dtype)

    with torch.autocast(device.type, enabled=False):
        if not is_double and encoded.numel() > 0 and TRITON.is_on:
            from halfstep.ops.transducer import fused_cells, lattice_kernels

            frames = lengths_on(device, frames)
            counts = lengths_on(device, counts)
            labels = send(labels, device).contiguous()
            scores = fused_cells.cell_scores(
                encoded, predicted, joiner, frames, labels, counts, topology
            )
            return lattice_kernels.lattice_losses(scores, frames, counts, topology)

        frames = torch.as_tensor(frames).cpu().long()
        counts = torch.as_tensor(counts).cpu().long()
        labels = labels.cpu().long()
        _check_values(frames, labels, counts, encoded.shape[1], classes, topology.blank)
        scores = cells.cell_scores(encoded, predicted, joiner, frames, labels, counts, topology)
        # The recursions are many small steps in fp64, which suit the host.
        return lattice.lattice_losses(scores.cpu(), frames, counts, topology).to(device)


def _check_shapes(
    encoded: Tensor,
    predicted: Tensor,
    joiner: Joiner,
    frames: Lengths,
    labels: Tensor,
    counts: Lengths,
) -> None:
    batch, _, width = encoded.shape
    if not len(frames) == len(labels) == len(counts) == batch:
        raise ValueError(
            f"A transducer needs a length, labels and their count for each of {batch} rows."
        )
    needed = (batch, labels.shape[1] + 1, width)
    if predicted.shape != needed:
        raise ValueError(
            f"The predictor's output is {tuple(predicted.shape)}, but {needed} is needed: a "
            "position before the first label and one after each, as wide as the encoder's output."
        )
    if joiner.weight.shape[1] != width:
        raise ValueError(f"The joiner is {joiner.weight.shape[1]} wide, and its inputs {width}.")
    if joiner.activation not in ACTIVATIONS:
        raise ValueError(
            f"The joiner's activation is {joiner.activation!r}, "
            f"which is not one of {', '.join(ACTIVATIONS)}."
        )


def _check_values(
    frames: Tensor, labels: Tensor, counts: Tensor, time: int, classes: int, blank: int
) -> None:
    units = labels.shape[1]
    if ((frames < 0) | (frames > time)).any():
        raise ValueError(f"The lengths {frames.tolist()} are not all from 0 to {time} frames.")
    if ((counts < 0) | (counts > units)).any():
        raise ValueError(f"The counts {counts.tolist()} are not all from 0 to {units} labels.")
    real = labels[torch.arange(units) < counts[:, None]]
    wrong = real[(real < 0) | (real >= classes) | (real == blank)]
    if len(wrong):
        raise ValueError(
            f"A label is {int(wrong[0])}, but it must be one of {classes} classes, "
            f"and not the blank, which is {blank}."
        )
