"""The CTC loss."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.runtime.cuda.graphs import Tensors, in_chunks, scan
from halfstep.runtime.cuda.shapes import rounded
from halfstep.runtime.cuda.transfer import send
from halfstep.runtime.fast_paths import FastPath
from halfstep.runtime.trees import widen

GRAPHED = FastPath("CTC in CUDA graphs")
"""PyTorch's kernel waits for the device whenever it sends the lengths, forward and backward."""


def ctc_losses(
    log_probs: Tensor, frames: Sequence[int], labels: Tensor, counts: Sequence[int], blank: int = 0
) -> Tensor:
    """Each utterance's negative log-likelihood, which is infinite if it cannot align.

    ``log_probs (batch, time, classes)``, ``labels (batch, units)``.
    """
    if GRAPHED.is_on:
        return _graphed(log_probs, frames, labels, counts, blank)
    device = log_probs.device
    # Apple's GPU may have no CTC, and CUDA's backward pass is not deterministic.
    if device.type == "mps" or torch.are_deterministic_algorithms_enabled():
        log_probs = log_probs.cpu()
    lengths = torch.tensor(frames), torch.tensor(counts)
    time_first, labels = log_probs.transpose(0, 1), labels.to(log_probs.device)
    return F.ctc_loss(time_first, labels, *lengths, blank, reduction="none").to(device)


def _graphed(
    log_probs: Tensor, frames: Sequence[int], labels: Tensor, counts: Sequence[int], blank: int
) -> Tensor:
    """After its last frame an utterance stays in its last blank, so that all end together."""
    (batch, time, _), device, most = log_probs.shape, log_probs.device, max(counts)
    ends, lasts = send(torch.tensor([frames, [2 * count for count in counts]]), device)[:, :, None]
    states = torch.arange(rounded(2 * most + 1, 32), device=device)
    units = states.new_full((batch, len(states)), blank)
    units[:, 1 : 2 * most : 2].copy_(send(labels, device)[:, :most])
    units.masked_fill_(states > lasts, blank)

    steps = in_chunks(time + 1)
    emitted = widen(log_probs.gather(2, units[:, None].expand(-1, time, -1))).transpose(0, 1)
    is_heard = (torch.arange(steps, device=device)[:, None, None] < ends) & (states <= lasts)
    rest = _only(states == lasts, emitted)
    emitted = torch.where(is_heard, F.pad(emitted, (0, 0, 0, 0, 0, steps - time)), rest)
    losses: Tensor = _Alignments.apply(emitted, units, rest)  # type: ignore[no-untyped-call]
    return losses


def _only(is_possible: Tensor, like: Tensor) -> Tensor:
    return like.new_full(is_possible.shape, -math.inf).masked_fill_(is_possible, 0)


def _advance(emitted: Tensor, skips: Tensor, scores: Tensor) -> Tensors:
    """``arriving`` is the log-probability of reaching each state, before it emits."""
    arriving, shifted = torch.empty_like(emitted), F.pad(scores, (2, 0), value=-math.inf)
    twice, once, scores = shifted[:, :-2], shifted[:, 1:-1], shifted[:, 2:]
    for into, emission in zip(arriving, emitted, strict=True):
        torch.logaddexp(torch.logaddexp(scores, once), twice + skips, out=into)
        torch.add(into, emission, out=scores)
    return {"arriving": arriving, "scores": scores}


class _Alignments(torch.autograd.Function):
    """``emitted (time, batch, states)``. The backward variables are the forward ones of the
    mirrored problem, so both come from one loop."""

    @staticmethod
    def forward(ctx: Any, emitted: Tensor, units: Tensor, last: Tensor) -> Tensor:
        batch = len(units)
        more = 0, 0, 0, rounded(2 * batch, 16) - 2 * batch
        units = torch.cat([units, units.flip(1)])
        skips = _only(units != units.roll(2, 1), emitted)
        first = F.pad(last.new_zeros(batch, 1), (0, last.shape[1] - 1), value=-math.inf)
        arriving = scan(
            _advance,
            {"skips": F.pad(skips, more)},
            {"scores": F.pad(torch.cat([first, last.flip(1)]), more)},
            {"emitted": F.pad(torch.cat([emitted, emitted.flip(0, 2)], 1), more)},
        )["arriving"]
        through = emitted + arriving[:, :batch]
        total = through[-1].amax(1)  # only the last state is possible there
        through.add_(arriving[:, batch : 2 * batch].flip(0, 2))
        ctx.save_for_backward(through.softmax(2))
        return -total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * -grad[:, None], None, None
