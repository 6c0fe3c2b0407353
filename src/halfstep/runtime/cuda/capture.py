"""Recording CUDA graphs. No other file calls CUDA's graph interface."""

from collections.abc import Callable
from contextlib import suppress

import torch


class Recorder:
    """Its graphs share their scratch memory, so each must keep its results elsewhere.

    Drop them all together: they share cuBLAS's workspace, which newer PyTorch frees with any one.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        """What repeats the kernels of ``work``, on the same addresses. On a CPU, ``work`` itself.

        ``torch.cuda.graph`` would wait for the device and empty the allocator's cache each time.
        """
        if self._device.type != "cuda":
            return work
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                work()  # cuBLAS makes its handle and workspace, which it cannot while recording
                return self._capture(work).replay
        finally:
            main.wait_stream(self._stream)

    def _capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # The threads that pin batches and write checkpoints may call CUDA meanwhile.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                self._mend()
                raise
        return graph

    def _mend(self) -> None:
        """A capture that CUDA rejects leaves PyTorch's allocator and generator believing that it
        goes on, and the plain path could then not draw a dropout mask."""
        for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
            with suppress(AttributeError, RuntimeError):
                getattr(torch._C, name)(torch.cuda.current_device(), self._pool)
        with suppress(RuntimeError):  # the generator is reset by a capture that ends well
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                torch.zeros(1, device=self._device)
            finally:
                graph.capture_end()


def kernel_settings() -> object:
    """The global settings that choose kernels. A graph keeps those that it was recorded under."""
    matmul = torch.backends.cuda.matmul
    try:
        tf32 = matmul.allow_tf32
    except RuntimeError:  # the flags of PyTorch 2.9 are in use
        tf32 = matmul.fp32_precision
    return tf32, torch.are_deterministic_algorithms_enabled()
