"""Inputs for CTC and LF-MMI, and their losses and gradients with and without the kernels."""

import random
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.recipes.mmi import graphs
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda.kernels import TRITON


class Outcome(NamedTuple):
    """Each row's loss, and the logits' gradient for a sum that weighs each row differently."""

    losses: Tensor
    gradient: Tensor


def outcome(losses_of, logits, paths=()):
    """Run ``losses_of(log_probs)`` forward and backward, with these fast paths on."""
    logits = logits.detach().requires_grad_()
    with fast_paths.enabled(frozenset(path.name for path in paths)):
        losses = losses_of(logits.log_softmax(2))
        weights = torch.linspace(1, 2, len(losses), device=losses.device, dtype=losses.dtype)
        [gradient] = torch.autograd.grad(losses, logits, weights)
    return Outcome(losses.detach(), gradient)


def by_kernels(losses_of, logits):
    """Give the outcome of the Triton kernels."""
    return outcome(losses_of, logits, [TRITON])


def by_reference(losses_of, logits):
    """Give the outcome of the reference implementation in float64, rounded to fp32."""
    exact = outcome(losses_of, logits.double())
    return Outcome(exact.losses.float(), exact.gradient.float())


def random_graphs(word_counts, classes, most_variants=3, seed=0):
    """Draw a numerator graph with each number of words, of one to three phones each."""
    rng = random.Random(seed)

    def pronunciation():
        return tuple(rng.randrange(2, classes) for _ in range(rng.randint(1, 3)))

    def word():
        return sorted({pronunciation() for _ in range(rng.randint(1, most_variants))})

    return graphs.numerators([[word() for _ in range(count)] for count in word_counts])


def random_bigram(classes):
    """Draw a phone bigram in which some pairs are thousands of times as likely as others."""
    return (2 * torch.randn(classes, classes)).log_softmax(1)
