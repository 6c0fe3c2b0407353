"""The code that a GPU replays as graphs, run on its fixed buffers on a CPU, against its twins."""

import gc

import pytest
import torch
from models.test_recurrent import CPU, SHAPES, results, synthesizer
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from halfstep.ops import ctc
from halfstep.ops.recurrent import chunked
from halfstep.ops.recurrent.layer import Weights
from halfstep.ops.recurrent.steps import Steps
from halfstep.precision.agreement import relative_error
from halfstep.precision.formats import Numerics, cuda_tf32
from halfstep.precision.tracing import RangeTracer
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda import capture, graphs
from halfstep.runtime.cuda.shapes import rounded
from halfstep.runtime.system.memory import LiveBytes

ALL = frozenset({graphs.GRAPHS.name, ctc.GRAPHED.name})


@pytest.fixture(autouse=True)
def _fresh():
    graphs.release()


def outputs(model, inputs):
    return lambda: [x for x in vars(model(*inputs)).values() if x is not None]


def running_sum(x, total, gain):
    sums = total + x.mul_(gain).cumsum(0)
    return {"sums": sums, "total": sums[-1]}


def summed(x, gain=1.0, **options):
    state = {"total": torch.zeros(x.shape[1])}
    return graphs.scan(running_sum, {"gain": torch.tensor(gain)}, state, {"x": x}, **options)


def test_a_scan_carries_its_state_and_reads_its_arguments_anew():
    for gain, chunks in ((1.0, 3), (2.0, 1), (3.0, 2)):
        x = torch.randn(chunks * graphs.CHUNK, 5)
        found = summed(x, gain)
        summed(torch.randn(graphs.CHUNK, 5))  # which must not change the results before it
        torch.testing.assert_close(found["sums"], gain * x.cumsum(0))
        torch.testing.assert_close(found["total"], gain * x.sum(0))
    assert len(graphs._arenas[CPU].graphs) == 1


def test_shapes_share_one_arena_and_settings_do_not_share_a_graph():
    with torch.inference_mode():
        summed(torch.ones(graphs.CHUNK, 1000))
    arena = graphs._arenas[CPU]
    for width in (10, 900, 1000):
        assert summed(torch.ones(graphs.CHUNK, width))["total"].eq(graphs.CHUNK).all()
    with cuda_tf32(True):
        summed(torch.ones(graphs.CHUNK, 10))
    assert graphs._arenas[CPU] is arena and len(arena.graphs) == 4
    assert summed(torch.ones(graphs.CHUNK, 5000))["total"].eq(graphs.CHUNK).all()
    assert len(graphs._arenas[CPU].graphs) == 1


def test_a_recording_that_runs_out_of_memory_is_tried_once_more(monkeypatch):
    def record(_, work):
        if failures.pop():
            raise torch.OutOfMemoryError("the cache holds it all")
        return work

    monkeypatch.setattr(capture.Recorder, "record", record)
    failures = [True, True, False, True]
    assert summed(torch.ones(graphs.CHUNK, 2))["total"].eq(graphs.CHUNK).all()
    with pytest.raises(torch.OutOfMemoryError):
        summed(torch.ones(graphs.CHUNK, 3))
    assert not failures and not graphs._arenas


def test_watching_fp16s_range_sees_an_overflow_that_a_gate_swallows_inside_a_graph(monkeypatch):
    hidden = lambda _, work: _disable_current_modes()(work)  # noqa: E731
    monkeypatch.setattr(capture.Recorder, "record", hidden)
    cell, steps, numerics = nn.LSTMCell(2, 8), Steps([5], CPU), Numerics("fp16")
    cell.weight_hh.data.fill_(6e4)
    projected, tracer = torch.ones(5, 32), RangeTracer()
    with numerics.kernels(cell, CPU), numerics.forward(CPU), fast_paths.taking(ALL), tracer:
        out = chunked.recur(Weights.of(cell), projected, steps, None)
    assert out.isfinite().all() and tracer.peaks() == {"": torch.inf}


def test_lengths_are_rounded_to_a_few_sizes_that_waste_at_most_a_quarter():
    sizes = {size: rounded(size, 8) for size in range(32, 4097)}
    assert all(size <= padded <= 1.25 * size for size, padded in sizes.items())
    assert len(set(sizes.values())) == 4 * 7 + 1


@pytest.mark.parametrize("name", SHAPES)
def test_the_chunked_decoder_gives_the_plain_ones_outputs_and_gradients(name):
    model, inputs = synthesizer(name, torch.float64, lengths=(23, 3 * graphs.CHUNK + 7, 7))
    plain = results(model, outputs(model, inputs), plain=True)
    with fast_paths.taking(ALL):
        fast = results(model, outputs(model, inputs), plain=False)
    assert graphs._arenas
    torch.testing.assert_close(fast, plain, atol=1e-9, rtol=1e-9)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["tacotron2", "tacotron"])
def test_the_chunked_decoder_rounds_no_worse_than_the_loop(name, precision):
    model, inputs = synthesizer(name, lengths=(50, 70, 20))
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0

    def gradient(numerics, on):
        with numerics.kernels(model, CPU), fast_paths.taking(on):
            return results(model, numerics.forward(CPU)(outputs(model, inputs)), False)[1]

    exact = gradient(Numerics(), frozenset())
    loop, graphed = (gradient(Numerics(precision), on) for on in (frozenset(), ALL))
    assert 0 < relative_error(graphed, exact) < 1.5 * relative_error(loop, exact)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_a_chunked_layer_is_the_packed_one(kind):
    cell, steps = kind(5, 6).double(), Steps([4, 2 * graphs.CHUNK, 1, *[9] * 6], CPU)
    x = torch.randn(steps.frames, 5, dtype=torch.float64)

    def compute():
        weights = Weights.of(cell)
        return [chunked.recur(weights, weights.project(x), steps, None)]

    packed = results(cell, compute, False)
    with fast_paths.taking(ALL):
        torch.testing.assert_close(results(cell, compute, False), packed, atol=1e-10, rtol=1e-10)
    assert graphs._arenas


def test_a_chunked_pass_frees_its_tensors_without_the_garbage_collector():
    model, inputs = synthesizer("tacotron2")
    gc.disable()
    try:
        for _ in range(2):  # the first pass also makes the arena
            with fast_paths.taking(ALL), LiveBytes(0, None) as counter:
                model(*inputs).mels.sum().backward()
                model.zero_grad()
    finally:
        gc.enable()
    assert counter.live == 0 < counter.peak


def ctc_results(logits, *arguments):
    losses = ctc.ctc_losses(logits.log_softmax(2), *arguments)
    weighted = losses * torch.arange(1, len(losses) + 1)
    return losses, torch.autograd.grad(weighted.sum(), logits)[0]


@pytest.mark.parametrize("blank", [0, 4])
@pytest.mark.parametrize("time", [graphs.CHUNK - 1, graphs.CHUNK, 45])
def test_the_chunked_ctc_is_pytorchs(time, blank):
    logits = torch.randn(5, time, 5, dtype=torch.float64, requires_grad=True)
    labels, counts = torch.randint(1, 4, (5, 9)), [7, 0, 3, 1, 2]
    labels[2], labels[3, 1:] = 2, -100
    arguments = [time, 6, 5, 1, time - 1], labels, counts, blank
    wanted = ctc_results(logits, *arguments)
    with fast_paths.taking(ALL):
        torch.testing.assert_close(ctc_results(logits, *arguments), wanted, atol=1e-10, rtol=1e-10)
    assert graphs._arenas


def test_the_chunked_ctc_is_infinite_for_only_the_utterance_that_cannot_align():
    with fast_paths.taking(ALL):
        losses, gradient = ctc_results(
            torch.randn(2, 5, 3, requires_grad=True), [4, 5], torch.ones(2, 3).long(), [3, 3]
        )
    assert losses.isinf().tolist() == [True, False] and gradient[1].isfinite().all()
