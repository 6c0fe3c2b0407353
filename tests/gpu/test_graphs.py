"""The code that a GPU replays as graphs, run on its fixed buffers on a CPU.

It works in chunks of ``graphs.CHUNK`` time steps, and must equal its reference implementations.
"""

import pytest
import torch
from support import CPU

from halfstep.precision.formats import cuda_tf32
from halfstep.runtime.cuda import capture, graphs
from halfstep.runtime.cuda.shapes import bucketed_size

ALL_GRAPHS = frozenset({graphs.GRAPHS.name})
NO_GRAPHS = frozenset()


@pytest.fixture(autouse=True)
def _no_graphs_yet():
    graphs.release()


def recorded_graphs():
    """Count the graphs that are kept for the CPU."""
    return len(graphs._arenas[CPU].graphs) if CPU in graphs._arenas else 0


def running_sum_chunk(x, total, gain):
    sums = total + x.mul_(gain).cumsum(0)
    return {"sums": sums, "total": sums[-1]}


def scan_running_sum(x, gain=1.0):
    """Scan ``x (time, width)`` for the running ``sums`` of ``gain * x``, and their ``total``."""
    fixed = {"gain": torch.tensor(gain)}
    state = {"total": torch.zeros(x.shape[1])}
    return graphs.scan(running_sum_chunk, fixed, state, {"x": x})


def assert_a_scan_sums_ones(width):
    result = scan_running_sum(torch.ones(graphs.CHUNK, width))
    assert result["total"].eq(graphs.CHUNK).all()


def test_a_scan_carries_its_state_and_reads_its_arguments_anew():
    for gain, chunks in ((1.0, 3), (2.0, 1), (3.0, 2)):
        x = torch.randn(chunks * graphs.CHUNK, 5)
        result = scan_running_sum(x, gain)
        scan_running_sum(torch.randn(graphs.CHUNK, 5))  # which must not change the last result
        torch.testing.assert_close(result["sums"], gain * x.cumsum(0))
        torch.testing.assert_close(result["total"], gain * x.sum(0))
    assert recorded_graphs() == 1


def test_shapes_share_one_arena_and_settings_do_not_share_a_graph():
    with torch.inference_mode():
        assert_a_scan_sums_ones(width=1000)
    arena = graphs._arenas[CPU]
    for width in (10, 900, 1000):
        assert_a_scan_sums_ones(width)
    with cuda_tf32(True):
        assert_a_scan_sums_ones(width=10)
    assert graphs._arenas[CPU] is arena
    assert recorded_graphs() == 4

    assert_a_scan_sums_ones(width=5000)  # which needs a larger arena
    assert recorded_graphs() == 1


def test_a_recording_that_runs_out_of_memory_is_tried_once_more(monkeypatch):
    def record(_recorder, work):
        if attempts.pop(0) == "out of memory":
            raise torch.OutOfMemoryError("the cache holds it all")
        return work

    monkeypatch.setattr(capture.Recorder, "record", record)
    attempts = ["out of memory", "succeeds"]
    assert_a_scan_sums_ones(width=2)
    assert not attempts

    attempts = ["out of memory", "out of memory"]
    with pytest.raises(torch.OutOfMemoryError):
        scan_running_sum(torch.ones(graphs.CHUNK, 3))
    assert not attempts
    assert not graphs._arenas


def test_lengths_are_rounded_to_a_few_sizes_that_waste_at_most_a_quarter():
    padded_sizes = {size: bucketed_size(size, 8) for size in range(32, 4097)}
    assert all(size <= padded <= 1.25 * size for size, padded in padded_sizes.items())
    octaves = 7
    assert len(set(padded_sizes.values())) == 4 * octaves + 1
