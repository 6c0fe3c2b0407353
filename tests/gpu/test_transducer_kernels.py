"""The transducer losses' kernels in Triton's interpreter, against the reference implementation."""

import math
from dataclasses import replace

import pytest
import torch
from fake_gpu import GPU
from support import needs_triton
from transducer_cases import (
    TDT,
    TOPOLOGIES,
    assert_same,
    awkward_case,
    by_kernels,
    by_reference,
    draw_case,
    losses_of,
    outcome,
    relative_errors,
)

from halfstep.runtime import fast_paths
from halfstep.runtime.cuda.capture import Recorder
from halfstep.runtime.cuda.kernels import TRITON

# The interpreter computes with NumPy, which warns of the logarithm of 0.
pytestmark = [needs_triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture(autouse=True)
def _poisoned_memory():
    """Fill new tensors with NaN, to show stray reads."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "activation"),
    [
        pytest.param("rnnt", "relu"),
        pytest.param("tdt", "tanh", marks=pytest.mark.slow),
        pytest.param("monotonic", "silu", marks=pytest.mark.slow),
        pytest.param("tdt in long jumps", "sigmoid", marks=pytest.mark.slow),
    ],
)
def test_awkward_rows_equal_the_reference_whatever_their_padding_holds(name, activation):
    case = awkward_case(TOPOLOGIES[name], activation)
    assert_same(by_kernels(case), by_reference(case), 2e-5)


@pytest.mark.slow
def test_tiles_and_blocks_may_end_anywhere(monkeypatch):
    monkeypatch.setattr("halfstep.ops.transducer.lattice_kernels._TILE_CELLS", 2)
    sizes = {
        "_BLOCK_ELEMENTS": 3 * 4 * 16,  # three frames
        "_JOIN_ROWS": 2,
        "_JOIN_COLUMNS": 4,
        "_LOGIT_TILE_ELEMENTS": 8 * 32,
        "_MOST_LOGIT_COLUMNS": 4,
    }
    for name, size in sizes.items():
        monkeypatch.setattr(f"halfstep.ops.transducer.fused_cells.{name}", size)
    case = draw_case([4, 3], [3, 2], TDT, "gelu", classes=7)
    assert_same(by_kernels(case), by_reference(case), 2e-5)


def test_a_batch_without_labels_and_a_frozen_joiner_without_a_bias():
    case = draw_case([2], [0])
    expected = outcome(replace(case, bias=0 * case.bias))
    encoded = case.encoded.requires_grad_()
    with fast_paths.enabled(frozenset({TRITON.name})):
        losses_of(replace(case, bias=None)).sum().backward()
    torch.testing.assert_close(encoded.grad, expected.encoded)


@pytest.mark.parametrize(("half", "tolerance"), [(torch.bfloat16, 0.04), (torch.float16, 0.004)])
def test_half_precision_stays_close(half, tolerance):
    case = draw_case([3], [2], TDT, "tanh")
    with torch.autocast("cpu", half):
        actual = by_kernels(case)
    assert 1e-5 < max(relative_errors(actual, by_reference(case))) < tolerance


@pytest.mark.slow
def test_large_losses_cost_the_gradient_no_precision():
    case = draw_case([24], [4])
    case.bias[0] = -200
    actual = by_kernels(case)
    assert actual.losses > 4000
    assert max(relative_errors(actual, by_reference(case))) < 3e-5


def test_a_fault_or_a_value_out_of_range_gives_nan_in_its_own_row():
    case = draw_case([4, 2, 2, 2, 2, 2], [1] * 6, TOPOLOGIES["tdt in long jumps"])
    case.encoded[1, 1, 0] = math.nan  # which no path meets
    case.labels[2] = 5
    case.labels[3] = 0
    case.frames[4] = 5
    case.counts[5] = 2
    actual = by_kernels(case)
    assert actual.losses.isfinite().tolist() == [True] + [False] * 5
    assert actual.losses[1:].isnan().all()
    assert actual.encoded.isnan().flatten(1).any(1).tolist() == [False] + [True] * 5


def test_a_gpu_without_the_kernels_equals_the_reference(fake_gpu):
    case = awkward_case(TDT)
    actual = outcome(case.to(GPU))
    assert_same([part.cpu() for part in actual], list(by_reference(case)), 2e-5)


def test_a_graph_follows_new_lengths(fake_gpu):
    recorded = draw_case([3, 2], [2, 1], TDT).to(GPU)
    outcomes = []
    replay = Recorder(GPU).record(lambda: outcomes.append(by_kernels(recorded)))
    other = draw_case([0, 3], [0, 2], TDT)
    recorded.copy_(other)
    replay()
    assert_same([part.cpu() for part in outcomes[-1]], list(by_reference(other)), 2e-5)
