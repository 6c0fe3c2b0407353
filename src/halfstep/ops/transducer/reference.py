"""The reference implementation: all of an utterance's logits, a loop over cells, and autograd."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from halfstep.ops.dtypes import at_least_fp32
from halfstep.ops.transducer.joiner import Joiner
from halfstep.ops.transducer.topology import Topology


def reference_losses(
    encoded: Tensor,
    predicted: Tensor,
    joiner: Joiner,
    frames: list[int],
    labels: Tensor,
    counts: list[int],
    topology: Topology,
) -> Tensor:
    """Compute each utterance's negative log-likelihood, slowly."""
    losses = []
    for row, (length, count) in enumerate(zip(frames, counts, strict=True)):
        logits = joiner.logits(encoded[row, :length, None], predicted[row, None, : count + 1])
        logits = logits.to(at_least_fp32(logits.dtype))
        losses.append(_utterance_loss(logits, labels[row, :count].tolist(), topology))
    return torch.stack(losses)


def _utterance_loss(logits: Tensor, labels: list[int], topology: Topology) -> Tensor:
    """Sum over the paths through ``logits (frames, labels + 1, outputs)``."""
    frames, positions, outputs = logits.shape
    classes = outputs - len(topology.durations)
    token_scores = logits[..., :classes].log_softmax(-1) - topology.sigma
    duration_scores = logits[..., classes:].log_softmax(-1)
    # Through this every input has a gradient, and a score that is not finite makes the loss NaN.
    label_scores = token_scores[:, range(len(labels)), labels]
    zero = 0 * (
        token_scores[..., topology.blank].sum() + label_scores.sum() + duration_scores.sum()
    )

    arriving: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
    arriving[0, 0].append(zero)
    for t in range(frames):
        for u in range(positions):
            if not arriving[t, u]:
                continue
            alpha = torch.stack(arriving[t, u]).logsumexp(0)
            for arc in topology.arcs:
                if u + arc.labels >= positions or t + arc.margin >= frames:
                    continue
                score = token_scores[t, u, labels[u] if arc.labels else topology.blank]
                if arc.duration is not None:
                    score = score + duration_scores[t, u, arc.duration]
                arriving[t + arc.frames, u + arc.labels].append(alpha + score)

    complete = arriving[frames, len(labels)]
    return -torch.stack(complete).logsumexp(0) if complete else zero + math.inf
