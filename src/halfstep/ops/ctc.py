"""The CTC loss: PyTorch's kernel, which is the reference, and a version for CUDA graphs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.ops.lengths import Lengths
from halfstep.runtime.cuda.graphs import Tensors, round_up_to_chunks, scan
from halfstep.runtime.cuda.shapes import bucketed_size
from halfstep.runtime.cuda.transfer import send
from halfstep.runtime.fast_paths import FastPath
from halfstep.runtime.trees import widen

GRAPHED = FastPath("CTC in CUDA graphs")
"""PyTorch's kernel waits for the device whenever it sends the lengths, forward and backward."""

# A CUDA graph is recorded for each shape, so sizes are rounded up to multiples of these.
_STATE_MULTIPLE = 32
_ROW_MULTIPLE = 16


def ctc_losses(
    log_probs: Tensor, frames: Lengths, labels: Tensor, counts: Lengths, blank: int = 0
) -> Tensor:
    """Compute each utterance's negative log-likelihood, which is infinite if it cannot align.

    ``log_probs`` is ``(batch, time, classes)`` with ``frames`` real frames in each row, and
    ``labels`` is ``(batch, units)`` with ``counts`` real units. The result is ``(batch,)``.
    A padding row, with no frames and no units, has a loss and a gradient of 0.
    """
    if not isinstance(frames, Tensor) and not isinstance(counts, Tensor) and GRAPHED.is_on:
        return _graphed_losses(log_probs, frames, labels, counts, blank)
    return _reference_losses(log_probs, frames, labels, counts, blank)


def _reference_losses(
    log_probs: Tensor, frames: Lengths, labels: Tensor, counts: Lengths, blank: int
) -> Tensor:
    device = log_probs.device
    # Apple's GPU may have no CTC, and CUDA's backward pass is not deterministic.
    if device.type == "mps" or torch.are_deterministic_algorithms_enabled():
        log_probs = log_probs.cpu()
    losses = F.ctc_loss(
        log_probs.transpose(0, 1),
        labels.to(log_probs.device),
        input_lengths=torch.as_tensor(frames),
        target_lengths=torch.as_tensor(counts),
        blank=blank,
        reduction="none",
    )
    return losses.to(device)


def _graphed_losses(
    log_probs: Tensor, frames: Sequence[int], labels: Tensor, counts: Sequence[int], blank: int
) -> Tensor:
    """Lay out CTC's trellis in a fixed size, and run the forward-backward algorithm on it.

    Even states are blanks, and state ``2 i + 1`` is label ``i``. After its last frame an utterance
    stays in its last blank, so that all end together.
    """
    batch, time, _ = log_probs.shape
    device = log_probs.device
    most_labels = max(counts)
    ends = torch.tensor([frames, [2 * count for count in counts]])
    frame_counts, last_states = send(ends, device)[:, :, None]  # each (batch, 1)

    states = torch.arange(bucketed_size(2 * most_labels + 1, _STATE_MULTIPLE), device=device)
    state_classes = states.new_full((batch, len(states)), blank)
    state_classes[:, 1 : 2 * most_labels : 2].copy_(send(labels, device)[:, :most_labels])
    state_classes.masked_fill_(states > last_states, blank)

    padded_time = round_up_to_chunks(time + 1)
    emissions = log_probs.gather(2, state_classes[:, None].expand(-1, time, -1))
    emissions = widen(emissions).transpose(0, 1)  # (time, batch, states)
    is_real_frame = torch.arange(padded_time, device=device)[:, None, None] < frame_counts
    is_real = is_real_frame & (states <= last_states)
    final_scores = _log_mask(states == last_states, like=emissions)
    more_frames = (0, 0, 0, 0, 0, padded_time - time)
    emissions = torch.where(is_real, F.pad(emissions, more_frames), final_scores)
    losses: Tensor = _ForwardBackward.apply(emissions, state_classes, final_scores)  # type: ignore[no-untyped-call]
    return losses


def _log_mask(is_possible: Tensor, like: Tensor) -> Tensor:
    """Return 0 where something is possible, and minus infinity elsewhere."""
    return like.new_full(is_possible.shape, -math.inf).masked_fill_(is_possible, 0)


def _advance_chunk(emissions: Tensor, skip_scores: Tensor, alpha: Tensor) -> Tensors:
    """Run the forward recursion over ``emissions (steps, rows, states)``, in the log domain::

        arrivals[t, s] = logsumexp(alpha[s], alpha[s - 1], alpha[s - 2] + skip_scores[s])
        alpha[s] = arrivals[t, s] + emissions[t, s]

    So ``arrivals`` is the log-probability of reaching each state, before it emits.
    """
    arrivals = torch.empty_like(emissions)
    padded = F.pad(alpha, (2, 0), value=-math.inf)
    two_before = padded[:, :-2]
    one_before = padded[:, 1:-1]
    alpha = padded[:, 2:]  # writing to this view updates the other two
    for arrival, emission in zip(arrivals, emissions, strict=True):
        torch.logaddexp(torch.logaddexp(alpha, one_before), two_before + skip_scores, out=arrival)
        torch.add(arrival, emission, out=alpha)
    return {"arrivals": arrivals, "alpha": alpha}


class _ForwardBackward(torch.autograd.Function):
    """The losses ``(batch,)`` from the states' log-probabilities ``(time, batch, states)``.

    The backward variables are the forward ones of the mirrored problem, so both come from one loop
    over twice the batch. An emission's gradient is minus its state's posterior::

        posterior[t] = softmax(forward_arrivals[t] + emissions[t] + backward_arrivals[t])
    """

    @staticmethod
    def forward(ctx: Any, emissions: Tensor, state_classes: Tensor, final_scores: Tensor) -> Tensor:
        """Run both recursions, and save the posteriors."""
        batch, states = state_classes.shape
        more_rows = (0, 0, 0, bucketed_size(2 * batch, _ROW_MULTIPLE) - 2 * batch)
        state_classes = torch.cat([state_classes, state_classes.flip(1)])
        # A blank can be skipped between two different labels only.
        skip_scores = _log_mask(state_classes != state_classes.roll(2, 1), like=emissions)
        initial_scores = F.pad(final_scores.new_zeros(batch, 1), (0, states - 1), value=-math.inf)
        arrivals = scan(
            _advance_chunk,
            {"skip_scores": F.pad(skip_scores, more_rows)},
            {"alpha": F.pad(torch.cat([initial_scores, final_scores.flip(1)]), more_rows)},
            {"emissions": F.pad(torch.cat([emissions, emissions.flip(0, 2)], 1), more_rows)},
        )["arrivals"]
        path_scores = emissions + arrivals[:, :batch]
        log_likelihood = path_scores[-1].amax(1)  # only the last state is possible there
        path_scores.add_(arrivals[:, batch : 2 * batch].flip(0, 2))
        ctx.save_for_backward(path_scores.softmax(2))
        return -log_likelihood

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor, None, None]:
        """Return the gradient of the emissions."""
        [posteriors] = ctx.saved_tensors
        return posteriors * -grad_losses[:, None], None, None
