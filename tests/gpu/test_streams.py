"""Recording graphs and copying batches on side streams, under CUDA's rules."""

import itertools

import pytest
import torch
from fake_gpu import GPU

from halfstep.runtime.cuda import transfer
from halfstep.runtime.cuda.capture import Recorder


@pytest.fixture
def graphs(fake_gpu, monkeypatch):
    """The graphs that the test makes."""
    made = []
    graph_class = torch.cuda.CUDAGraph

    def new_graph():
        made.append(graph_class())
        return made[-1]

    monkeypatch.setattr(torch.cuda, "CUDAGraph", new_graph)
    return made


def test_each_replay_launches_the_recorded_work_once(fake_gpu):
    x = torch.eye(2, device=GPU)
    replay = Recorder(GPU).record(lambda: x @ x)
    with fake_gpu.counting() as counts:
        replay()
        replay()
    assert [kernel.name for kernel in counts.kernels] == ["mm", "mm"]


def test_recording_sees_earlier_work_and_is_seen_by_later_work_without_a_host_wait(fake_gpu):
    with fake_gpu.counting() as counts:
        inputs = torch.ones(2, 2, device=GPU)
        outputs = torch.empty(2, 2, device=GPU)
        replay = Recorder(GPU).record(lambda: torch.mm(inputs, inputs, out=outputs))
        inputs.fill_(3)
        replay()
        total = outputs.sum()
    assert not counts.waits
    assert total.item() == 72


def test_a_recorders_graphs_share_one_pool_and_let_other_threads_call_cuda(graphs):
    recorder = Recorder(GPU)
    for _ in range(2):
        recorder.record(lambda: torch.ones(1, device=GPU))
    first, second = graphs
    assert first.memory_pool is second.memory_pool
    assert first.error_mode == "thread_local"  # a loader's thread pins memory at any time


def test_a_recorder_keeps_its_stream_to_itself_while_others_come_and_go(graphs, monkeypatch):
    streams = itertools.cycle([torch.cuda.Stream() for _ in range(3)])
    monkeypatch.setattr(torch.cuda, "Stream", lambda _device: next(streams))
    x = torch.ones(2, device=GPU)
    lasting = Recorder(GPU)
    lasting.record(x.sum)
    for _ in range(4):
        Recorder(GPU).record(x.sum)
    first, *others = graphs
    assert first.stream not in [graph.stream for graph in others]


@pytest.mark.parametrize("fault", ["waits for the device", "raises in Python"])
def test_a_failed_recording_leaves_the_gpu_usable(fake_gpu, fault):
    outputs = torch.zeros(2, device=GPU)

    def work():
        outputs.add_(1)
        if not torch.cuda.is_current_stream_capturing():
            return
        if fault == "waits for the device":
            outputs.tolist()
        raise torch.OutOfMemoryError("no memory during capture")

    recorder = Recorder(GPU)
    with pytest.raises(RuntimeError, match=r"during capture|is capturing"):
        recorder.record(work)

    assert not fake_gpu.timeline.pools_in_capture
    outputs.uniform_()
    recorder.record(outputs.zero_)


def test_a_rejected_capture_does_not_keep_the_graphs_memory_for_ever(fake_gpu, graphs):
    x = torch.ones(2, device=GPU)
    recorder = Recorder(GPU)
    recorder.record(x.sum)
    with pytest.raises(RuntimeError, match="during capture"):
        recorder.capture(x.tolist)

    pool = graphs[0].memory_pool
    assert fake_gpu.timeline.pool_users[pool] == 1
    recorder.release()
    assert fake_gpu.timeline.pool_users[pool] == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_batch_arrives_before_it_is_read_without_a_host_wait(fake_gpu, dtype):
    with fake_gpu.counting() as counts:
        [batch] = transfer.send_batch([torch.ones(2, dtype=dtype)], GPU)
        total = batch.sum()
    assert batch.dtype == torch.float32
    assert not counts.waits
    assert total.item() == 2


def test_a_batch_is_copied_while_the_gpu_still_works_on_the_last_update(fake_gpu):
    update = torch.ones(2, device=GPU).memory.block.last_writer
    [batch] = transfer.send_batch([torch.ones(2)], GPU)
    copy = batch.memory.block.last_writer
    assert copy.stream.clock.get(update.stream, 0) < update.number


def test_the_next_batch_does_not_overwrite_one_that_the_gpu_still_reads(fake_gpu):
    [first] = transfer.send_batch([torch.ones(2)], GPU)
    first.sum()
    del first
    transfer.send_batch([torch.ones(2)], GPU)  # a Race, if it takes the same memory
