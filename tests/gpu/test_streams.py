"""Recording graphs and copying batches on side streams, against a model of CUDA's rules."""

import fake_cuda
import pytest
import torch
from fake_cuda import GPU, Memory, Race

from halfstep.runtime.cuda import transfer
from halfstep.runtime.cuda.capture import Recorder


@pytest.fixture
def cuda(monkeypatch):
    """A fake GPU. The test fails if it leaves a capture open, or a side stream current."""
    with fake_cuda.installed(monkeypatch) as cuda:
        yield cuda
    assert cuda.open_capture is None
    assert cuda.current_stream is cuda.default_stream


def test_the_model_shows_work_on_another_stream_only_after_a_wait(cuda):
    memory = Memory()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        cuda.launch("write", writes=memory)
    with pytest.raises(Race):
        cuda.launch("read", reads=memory)
    cuda.default_stream.wait_stream(side)
    cuda.launch("read", reads=memory)


def test_each_replay_launches_the_recorded_work_once(cuda):
    replay = Recorder(GPU).record(cuda.matmul)
    cuda.kernels.clear()
    replay()
    replay()
    assert [kernel.name for kernel in cuda.kernels] == ["matmul", "matmul"]


def test_recording_sees_earlier_work_and_is_seen_by_later_work_without_a_host_wait(cuda):
    inputs = Memory()
    outputs = Memory()
    cuda.launch("fill the inputs", writes=inputs)
    replay = Recorder(GPU).record(lambda: cuda.matmul(reads=inputs, writes=outputs))
    cuda.launch("refill the inputs", writes=inputs)
    replay()
    cuda.launch("read the outputs", reads=outputs)
    assert cuda.host_waits == 0


def test_a_recorders_graphs_share_one_memory_pool(cuda):
    recorder = Recorder(GPU)
    recorder.record(cuda.matmul)
    recorder.record(cuda.matmul)
    first, second = cuda.graphs
    assert first.pool is second.pool


def test_other_threads_may_call_cuda_during_a_recording(cuda):
    def work():
        cuda.matmul()
        cuda.pin_memory_in_another_thread()

    Recorder(GPU).record(work)
    assert not any(graph.is_rejected for graph in cuda.graphs)


@pytest.mark.parametrize("fault", ["waits for the device", "raises in Python"])
def test_a_failed_recording_leaves_the_gpu_usable(cuda, fault):
    outputs = Memory()

    def work():
        cuda.matmul(writes=outputs)
        if cuda.open_capture and fault == "waits for the device":
            cuda.make_the_host_wait()
        elif cuda.open_capture:
            raise torch.OutOfMemoryError("no memory during capture")

    recorder = Recorder(GPU)
    with pytest.raises(RuntimeError, match="during capture"):
        recorder.record(work)

    assert cuda.open_capture is None
    assert not cuda.pools_in_capture
    cuda.dropout()
    cuda.launch("reuse the outputs", writes=outputs)
    recorder.record(cuda.matmul)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_batch_arrives_before_it_is_read_without_a_host_wait(cuda, dtype):
    [batch] = transfer.send_batch([cuda.host_tensor(dtype)], GPU)
    cuda.launch("forward", reads=batch.memory)
    assert batch.dtype == torch.float32
    assert cuda.host_waits == 0


def test_a_batch_is_copied_while_the_gpu_still_works_on_the_last_update(cuda):
    update = cuda.launch("update")
    [batch] = transfer.send_batch([cuda.host_tensor()], GPU)
    copy = batch.memory.last_writer
    assert update not in copy.predecessors


def test_the_next_batch_does_not_overwrite_one_that_the_gpu_still_reads(cuda):
    [first] = transfer.send_batch([cuda.host_tensor()], GPU)
    cuda.launch("forward", reads=first.memory)
    first.free()
    transfer.send_batch([cuda.host_tensor()], GPU)  # a Race, if it takes the same memory
