"""The order of the calls to CUDA, which are checked against the installed PyTorch's signatures."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from halfstep.runtime.cuda import capture, transfer

GPU = torch.device("cuda", 0)


@pytest.fixture
def cuda(monkeypatch):
    """Its ``mock_calls`` has all calls in order."""
    log = mock.Mock()
    for name, kind in (("main", "Stream"), ("side", "Stream"), ("graph", "CUDAGraph")):
        log.attach_mock(mock.create_autospec(getattr(torch.cuda, kind), instance=True), name)

    @contextmanager
    def on(stream):
        assert stream is log.side
        log.enter()
        try:
            yield
        finally:
            log.leave()

    made = {"Stream": log.side, "current_stream": log.main, "CUDAGraph": log.graph}
    made |= {"graph_pool_handle": (0, 1), "current_device": 0, "device": mock.MagicMock()}
    for name, value in made.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.cuda, "stream", on)
    return log


def names(cuda):
    return " ".join(call[0] for call in cuda.mock_calls)


def test_a_graph_is_warmed_up_and_recorded_on_a_stream_of_its_own(cuda):
    assert capture.Recorder(GPU).record(cuda.work) is cuda.graph.replay
    assert names(cuda) == (
        "side.wait_stream enter work graph.capture_begin work graph.capture_end leave "
        "main.wait_stream"
    )


def test_a_rejected_capture_is_ended_and_followed_by_one_that_ends_well(cuda, monkeypatch):
    monkeypatch.setattr(torch, "zeros", cuda.zeros)
    cuda.work.side_effect = [None, RuntimeError("not permitted when stream is capturing")]
    cuda.graph.capture_end.side_effect = [RuntimeError("a previous error during capture"), None]
    with pytest.raises(RuntimeError, match="during capture"):
        capture.Recorder(GPU).record(cuda.work)
    assert names(cuda).endswith(
        "work graph.capture_end graph.capture_begin zeros graph.capture_end leave main.wait_stream"
    )


def test_a_batch_is_copied_beside_the_main_stream_which_waits_for_it_and_keeps_it(
    cuda, monkeypatch
):
    monkeypatch.setattr(transfer, "_copy_stream", torch.cuda.Stream)
    monkeypatch.setattr(transfer, "send", cuda.send)
    assert transfer.send_batch([torch.ones(2)], GPU) == [cuda.send.return_value]
    assert names(cuda) == "enter send leave main.wait_stream send().record_stream"
    cuda.main.wait_stream.assert_called_once_with(cuda.side)
    cuda.send.return_value.record_stream.assert_called_once_with(cuda.main)
