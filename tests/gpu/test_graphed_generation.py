"""WaveRNN's generation by graphs, run on their fixed buffers on a CPU."""

import copy

import pytest
import torch
from models.tiny_models import perturb, vocoder

from halfstep.models.wavernn import generation, graphed_sampling
from halfstep.runtime import checked, fast_paths
from halfstep.runtime.cuda import capture, graphs


@pytest.fixture(autouse=True)
def _with_graphs_on_a_cpu(monkeypatch):
    graphs.release()
    monkeypatch.setattr(fast_paths, "TRIED_ON", {"cpu"})
    yield
    graphs.release()


def generate(model, mels):
    return generation.generate(model, mels, target=70, overlap=12, generator=torch.Generator())


def generate_by_reference(model, mels):
    reference = copy.deepcopy(model)
    reference.use_reference = True
    return generate(reference, mels)


def raise_kernel_error(*_):
    raise RuntimeError("no kernel image is available")


def plant_recording_fault(monkeypatch, fault):
    """Make graphs fail to record, or give what they computed when they were recorded."""

    def record_stale(_recorder, work):
        work()
        return lambda: None

    if fault == "raises":
        monkeypatch.setattr(capture.Recorder, "record", raise_kernel_error)
    elif fault == "disagrees":
        monkeypatch.setattr(capture.Recorder, "record", record_stale)


RUNS_BY_FAULT = {"none": 4, "raises": 1, "disagrees": 1, "is slow": 1, "raises later": 2}
"""In two generations. Each has two while the graphs are on: its first samples, and the rest."""


@pytest.mark.parametrize("fault", RUNS_BY_FAULT)
@pytest.mark.parametrize("mode", ["raw", "mol"])
def test_generation_by_graphs_equals_the_reference_or_falls_back(monkeypatch, capsys, mode, fault):
    model = vocoder(mode).eval()
    mels = torch.randn(13, 7).double()
    expected = generate_by_reference(model, mels)

    run_by_graph = graphed_sampling.run
    runs = 0

    def counted_run(*arguments):
        nonlocal runs
        runs += 1
        if fault == "raises later" and runs > 1:
            raise_kernel_error()
        return run_by_graph(*arguments)

    loop_seconds = 1.0
    graph_seconds = 3.0 if fault == "is slow" else 0.5
    timings = iter([loop_seconds, graph_seconds])
    plant_recording_fault(monkeypatch, fault)
    monkeypatch.setattr(graphed_sampling, "run", counted_run)
    monkeypatch.setattr(checked, "_seconds", lambda *_: next(timings))

    for _ in range(2):
        torch.testing.assert_close(generate(model, mels), expected)
    assert runs == RUNS_BY_FAULT[fault]
    messages = capsys.readouterr().err.splitlines()
    if fault == "none":
        assert not messages
    else:
        [message] = messages
        assert "Going on without CUDA graphs: " in message


def test_one_graph_serves_several_lengths_and_new_weights_but_no_other_model(monkeypatch):
    recorders = []

    def record(recorder, work):
        recorders.append(recorder)
        return work

    def assert_generates_right(model, frames):
        mels = torch.randn(frames, 7).double()
        generation._checks[model] = checked.CheckedFastPath(graphs.GRAPHS, tolerance=0, is_on=True)
        torch.testing.assert_close(generate(model, mels), generate_by_reference(model, mels))

    monkeypatch.setattr(capture.Recorder, "record", record)
    model = vocoder("mol").eval()
    assert_generates_right(model, frames=20)
    perturb(model)
    assert_generates_right(model, frames=3)
    assert len(recorders) == 1

    assert_generates_right(vocoder("mol").eval(), frames=3)
    assert len(recorders) == 2
    assert recorders[0] is recorders[1]
    assert graphs.release()
    assert not graphs.release()
