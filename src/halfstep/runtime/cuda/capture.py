"""Recording CUDA graphs. No other file calls CUDA's graph interface."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

import torch

from halfstep.runtime import tf32, torch_compat
from halfstep.runtime.system import garbage

_STREAMS_OF_A_DEVICE = 32
"""``torch.cuda.Stream`` hands out this many in turn."""

_streams_in_use: "WeakKeyDictionary[Recorder, torch.cuda.Stream]" = WeakKeyDictionary()


class Recorder:
    """Records CUDA graphs that share one memory pool.

    They share their scratch memory, so each must keep its results elsewhere. Drop them all
    together: they also share cuBLAS's workspace, which newer PyTorch frees with any one of them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: list[torch.cuda.CUDAGraph] = []
        if device.type == "cuda":
            self._stream = _unused_stream(device)
            _streams_in_use[self] = self._stream
            self._pool = torch.cuda.graph_pool_handle()

    def release(self) -> None:
        """Drop all graphs with their memory, and start a new pool. None may be replayed again."""
        for graph in self._graphs:
            graph.reset()
        self._graphs = []
        if self._device.type == "cuda":
            self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        """Return a function that replays the kernels of ``work``, on the same addresses.

        On a CPU that is ``work`` itself. This does not use ``torch.cuda.graph``, which would wait
        for the device and empty the allocator's cache each time.
        """
        if self._device.type != "cuda":
            return work
        self.warm_up(work)
        return self.capture(work)

    def warm_up(self, work: Callable[[], object]) -> None:
        """Run ``work`` on the stream of the captures.

        The libraries then make their handles, plans and workspaces, as they cannot in a capture.
        """
        with self._on_own_stream():
            work()

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        """Do as ``record`` does, without the warm-up. No kernel runs."""
        if self._device.type != "cuda":
            return work
        # Destroying some forgotten graph would spoil the capture.
        with self._on_own_stream(), garbage.uncollected():
            return self._capture(work).replay

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        if self._device.type != "cuda":
            yield
            return
        main_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main_stream)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            main_stream.wait_stream(self._stream)

    def _capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        # The threads that pin batches and write checkpoints may call CUDA meanwhile.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                self._recover_from_rejected_capture()
                raise
        return graph

    def _recover_from_rejected_capture(self) -> None:
        """Tell PyTorch's allocator and random generator that the capture is over.

        After CUDA has rejected one they believe that it goes on, and the reference implementation
        could then not draw a dropout mask.
        """
        torch_compat.abandon_capture(self._pool)
        self._pool = torch.cuda.graph_pool_handle()  # no capture may join a pool without users
        with suppress(RuntimeError):  # the generator is reset by a capture that ends well
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                torch.zeros(1, device=self._device)
            finally:
                graph.capture_end()


def _unused_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a stream that no recorder has, if any is left: cuBLAS has a workspace for each."""
    for _ in range(_STREAMS_OF_A_DEVICE):
        stream = torch.cuda.Stream(device)
        if stream not in _streams_in_use.values():
            break
    return stream


def kernel_settings() -> Hashable:
    """Return the global settings that choose kernels. A graph keeps those of its recording."""
    return tf32.in_use(), torch.are_deterministic_algorithms_enabled()
