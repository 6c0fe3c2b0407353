"""The kernels of CTC and LF-MMI on a GPU, at full size. The interpreter cannot show their races."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
from gpu.loss_cases import by_kernels, by_reference, random_bigram, random_graphs
from gpu_rig import fp32_gradient
from support import needs_triton
from torch import Tensor
from workloads import build_recipe

from halfstep.ops.ctc import ctc_losses
from halfstep.ops.mmi import Graphs, mmi_losses
from halfstep.precision.agreement import relative_error, without_dropout
from halfstep.runtime.cuda.fixed_shapes import FIXED_SHAPES, pad_to
from halfstep.runtime.cuda.kernels import KERNEL_PATHS

pytestmark = needs_triton

ROWS = 8
REPEATS = 20


class Problem(NamedTuple):
    """A batch of varied lengths, whose last row is padding."""

    loss: Callable[..., Tensor]
    logits: Tensor
    inputs: list[Tensor]
    """What the loss takes after the log-probabilities."""

    def losses_of(self, log_probs):
        return self.loss(log_probs, *self.inputs)


def varied_frames(time):
    frames = torch.randint(time // 2, time, (ROWS,))
    frames[0] = time
    frames[-1] = 0
    return frames


def ctc_problem(time, classes, device):
    frames = varied_frames(time)
    counts = frames * 2 // 5
    counts[1] = 0
    inputs = [frames, torch.randint(classes - 1, (ROWS, time)), counts]
    return Problem(
        lambda *arguments: ctc_losses(*arguments, blank=classes - 1),
        torch.randn(ROWS, time, classes, device=device),
        [tensor.to(device) for tensor in inputs],
    )


def mmi_problem(time, classes, device):
    frames = varied_frames(time)
    graphs = random_graphs((frames[:-1] // 10).tolist(), classes, most_variants=6)
    inputs = [
        frames,
        pad_to(graphs.phones, ROWS, 2 * time),
        pad_to(graphs.neighbours, ROWS, 2, 7, 2 * time, value=-1),
        random_bigram(classes),
    ]

    def loss(log_probs, frames, phones, neighbours, bigram):
        return mmi_losses(log_probs, frames, Graphs(phones, neighbours), bigram, ctc_weight=0.1)

    logits = torch.randn(ROWS, time, classes, device=device)
    return Problem(loss, logits, [tensor.to(device) for tensor in inputs])


@pytest.mark.parametrize(
    ("make_problem", "time", "classes"),
    [
        (ctc_problem, 250, 10_000),
        (ctc_problem, 3000, 30),
        (mmi_problem, 250, 40),
        (mmi_problem, 700, 200),
    ],
)
def test_the_kernels_equal_the_reference_and_repeat_their_bits(
    cuda_rig, record_finding, make_problem, time, classes
):
    problem = make_problem(time, classes, cuda_rig.device)
    actual = by_kernels(problem.losses_of, problem.logits)
    expected = by_reference(problem.losses_of, problem.logits)
    error = (actual.gradient - expected.gradient).norm() / expected.gradient.norm()
    record_finding(f"gradient error {error:.1e}")
    torch.testing.assert_close(actual.losses, expected.losses, atol=1e-3, rtol=1e-5)
    assert error < 3e-3

    for _ in range(REPEATS):
        again = by_kernels(problem.losses_of, problem.logits)
        torch.testing.assert_close(again, actual, atol=0, rtol=0)


@pytest.mark.parametrize("make_problem", [ctc_problem, mmi_problem])
def test_a_graph_of_the_kernels_follows_new_lengths(cuda_rig, make_problem):
    recorded = make_problem(200, 40, cuda_rig.device)
    by_kernels(recorded.losses_of, recorded.logits)  # which compiles them
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = by_kernels(recorded.losses_of, recorded.logits)

    for _ in range(3):
        other = make_problem(200, 40, cuda_rig.device)
        recorded.logits.copy_(other.logits)
        for buffer, values in zip(recorded.inputs, other.inputs, strict=True):
            buffer.copy_(values)
        graph.replay()
        eager = by_kernels(other.losses_of, other.logits)
        torch.testing.assert_close(replayed, eager, atol=0, rtol=0)


def test_the_mmi_recipe_equals_its_reference_in_fixed_shapes(rig, record_finding):
    recipe = build_recipe(
        "conformer-mmi", data=(rig.corpus(),), device=rig.device_type, preset="tiny"
    )
    [batch] = recipe.data.load([np.arange(3)], seed=0, epoch=0)
    paths = (FIXED_SHAPES.name, *KERNEL_PATHS)
    with without_dropout(recipe.model):
        expected = fp32_gradient(recipe.model, recipe.loss, batch)
        actual = fp32_gradient(
            recipe.model, recipe.loss, batch, *paths, fixed_shapes=recipe.fixed_shapes
        )
    error = relative_error(actual, expected)
    record_finding(f"gradient error {error:.1e}")
    assert 0 < error < 2e-3
