"""The transducer losses' kernels on a GPU at full size. The interpreter cannot show their races."""

import pytest
import torch
from support import needs_triton
from transducer_cases import (
    TOPOLOGIES,
    assert_same,
    by_kernels,
    draw_case,
    outcome,
    relative_errors,
)

pytestmark = needs_triton

REPEATS = 10


def large_case(name, device, frames=(375, 300, 333, 0), counts=(60, 140, 0, 0)):
    """Draw a batch that takes several blocks, with a transcript that takes several tiles."""
    return draw_case(frames, counts, TOPOLOGIES[name], "tanh", classes=1025, width=640).to(device)


@pytest.mark.parametrize("name", ["rnnt", "monotonic", "tdt"])
@pytest.mark.parametrize(
    ("half", "tolerance"), [(None, 3e-3), (torch.float16, 0.01), (torch.bfloat16, 0.08)]
)
def test_the_transducer_kernels_equal_float64_and_repeat_their_bits(
    cuda_rig, record_finding, name, half, tolerance
):
    if half == torch.bfloat16 and not torch.cuda.is_bf16_supported():
        pytest.skip("this GPU has no bf16")
    case = large_case(name, cuda_rig.device)
    expected = outcome(case.to(torch.float64))
    with torch.autocast("cuda", half, enabled=half is not None):
        actual = by_kernels(case)
        for _ in range(REPEATS):
            assert_same(by_kernels(case), actual, 0)
    error = max(relative_errors(actual, expected))
    record_finding(f"error {error:.1e}")
    assert error < tolerance


def test_a_graph_of_the_transducer_kernels_follows_new_lengths(cuda_rig):
    recorded = large_case("tdt", cuda_rig.device)
    by_kernels(recorded)  # which compiles them
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = by_kernels(recorded)

    other = large_case("tdt", cuda_rig.device, frames=(0, 375, 9, 200), counts=(0, 3, 20, 140))
    recorded.copy_(other)
    graph.replay()
    assert_same(replayed, by_kernels(other), 0)
