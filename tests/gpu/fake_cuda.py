"""A model of CUDA's rules for streams, memory and graphs, which stands in for ``torch.cuda``.

Nothing is computed. The model tracks which kernels are certain to have finished before which, and
raises ``Race`` where a GPU could run two in either order. It raises ``RuntimeError`` where CUDA
would. So code passes in whatever order it makes its calls, as long as that order is correct.
"""

import functools
import inspect
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch

from halfstep.runtime import torch_compat
from halfstep.runtime.cuda import transfer

GPU = torch.device("cuda", 0)


class Race(AssertionError):
    """Two kernels use the same memory, one of them writes it, and nothing orders them."""


def _checked_against(real_method):
    """Make a fake method refuse the arguments that the installed PyTorch's would refuse."""
    signature = inspect.signature(real_method)

    def decorate(fake_method):
        @functools.wraps(fake_method)
        def checked(*args, **kwargs):
            signature.bind(*args, **kwargs)
            return fake_method(*args, **kwargs)

        return checked

    return decorate


@dataclass(eq=False)
class Kernel:
    """Work that was queued on a stream."""

    name: str
    predecessors: frozenset
    """The kernels that are certain to have finished when it starts."""


@dataclass(eq=False)
class Memory:
    """A block of the GPU's memory."""

    last_writer: Kernel | None = None
    readers: list = field(default_factory=list)
    """Since the last write."""


class Stream:
    """Runs its own kernels in order, and those of other streams first only where it has waited."""

    def __init__(self, cuda):
        self._cuda = cuda
        self.predecessors = set()
        """The kernels that will have finished before the next one on this stream starts."""
        self.has_cublas_workspace = False
        self.free_memory = []

    @_checked_against(torch.cuda.Stream.wait_stream)
    def wait_stream(self, stream):
        self.predecessors |= stream.predecessors

    def record_event(self):
        return frozenset(self.predecessors)

    def wait_event(self, event):
        self.predecessors |= event

    def synchronize(self):
        self._cuda.make_the_host_wait(self.predecessors)


class Graph:
    """Takes the kernels that are launched during its capture, and launches them on ``replay``."""

    def __init__(self, cuda):
        self._cuda = cuda
        self.launches = []
        self.is_rejected = False

    @_checked_against(torch.cuda.CUDAGraph.capture_begin)
    def capture_begin(self, pool=None, capture_error_mode="global"):
        cuda = self._cuda
        if cuda.current_stream is cuda.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        if cuda.open_capture:
            raise RuntimeError("another capture is still open")
        self.stream = cuda.current_stream
        self.pool = pool or object()
        self.error_mode = capture_error_mode
        cuda.open_capture = self
        cuda.pools_in_capture.add(self.pool)
        cuda.generator_is_in_capture = True

    @_checked_against(torch.cuda.CUDAGraph.capture_end)
    def capture_end(self):
        cuda = self._cuda
        if cuda.open_capture is not self or cuda.current_stream is not self.stream:
            raise RuntimeError("a capture must end on the stream that it began on")
        cuda.open_capture = None
        if self.is_rejected:  # PyTorch raises before it tells its allocator and its generator
            raise RuntimeError("operation failed due to a previous error during capture")
        cuda.pools_in_capture.discard(self.pool)
        cuda.generator_is_in_capture = False

    def replay(self):
        for launch in self.launches:
            launch()


class FakeCuda:
    """One GPU. Tests queue work with ``launch`` and the methods after it, and read the fields."""

    def __init__(self):
        self.default_stream = Stream(self)
        self.current_stream = self.default_stream
        self.kernels = []
        """All that were queued to run, in the order of their launches."""
        self.host_waits = 0
        self.graphs = []
        self.open_capture = None
        self.pools_in_capture = set()
        self.generator_is_in_capture = False
        self._finished = set()

    def launch(self, name, reads=None, writes=None):
        """Queue a kernel on the current stream and return it, or add it to the open capture."""
        if self.open_capture:
            if self.current_stream is not self.open_capture.stream:
                self._reject_capture("a kernel on another stream is not permitted")
            self.open_capture.launches.append(functools.partial(self.launch, name, reads, writes))
            return None

        kernel = Kernel(name, frozenset(self.current_stream.predecessors | self._finished))
        if reads:
            _require_order([reads.last_writer], kernel)
            reads.readers.append(kernel)
        if writes:
            _require_order([writes.last_writer, *writes.readers], kernel)
            writes.last_writer = kernel
            writes.readers = []
        self.current_stream.predecessors.add(kernel)
        self.kernels.append(kernel)
        return kernel

    def matmul(self, reads=None, writes=None):
        """Launch a matmul. The first on a stream makes cuBLAS's workspace, which no capture may."""
        if not self.current_stream.has_cublas_workspace:
            if self.open_capture:
                self._reject_capture("making cuBLAS's workspace is not permitted")
            self.current_stream.has_cublas_workspace = True
        return self.launch("matmul", reads, writes)

    def dropout(self):
        """Launch a kernel that draws random numbers."""
        if self.generator_is_in_capture and not self.open_capture:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
        return self.launch("dropout")

    def make_the_host_wait(self, kernels=None):
        """Wait for these kernels, or for all, as ``Tensor.item`` does. No capture may."""
        if self.open_capture:
            self._reject_capture("waiting for the device is not permitted")
        self.host_waits += 1
        self._finished |= set(self.kernels if kernels is None else kernels)

    def pin_memory_in_another_thread(self):
        """Do what a loader's thread may do at any time. It spoils a capture in the global mode."""
        if self.open_capture and self.open_capture.error_mode == "global":
            self.open_capture.is_rejected = True

    def host_tensor(self, dtype=torch.float32):
        """Make a tensor in pageable memory that can be copied to this GPU."""
        tensor = torch.zeros(2, dtype=dtype).as_subclass(HostTensor)
        tensor.fake_cuda = self
        return tensor

    def _reject_capture(self, reason):
        self.open_capture.is_rejected = True
        raise RuntimeError(f"{reason} when a stream is capturing")


def _require_order(earlier_kernels, kernel):
    for earlier in earlier_kernels:
        if earlier is not None and earlier not in kernel.predecessors:
            raise Race(f"'{kernel.name}' may start before '{earlier.name}' has finished")


class HostTensor(torch.Tensor):
    """A tensor on the host, whose copy to the GPU makes the host wait unless it is pinned."""

    fake_cuda: FakeCuda
    is_page_locked = False

    def pin_memory(self):
        pinned = self.fake_cuda.host_tensor(self.dtype)
        pinned.is_page_locked = True
        return pinned

    def to(self, device, non_blocking=False):
        assert device == GPU
        cuda = self.fake_cuda
        copy = DeviceTensor(cuda, self.dtype)
        cuda.launch("copy", writes=copy.memory)
        if not (self.is_page_locked and non_blocking):
            cuda.current_stream.synchronize()
        return copy


class DeviceTensor:
    """A tensor on the GPU, with memory from an allocator that has a cache for each stream."""

    def __init__(self, cuda, dtype):
        self._cuda = cuda
        self._own_stream = cuda.current_stream
        self._other_streams = []
        self.dtype = dtype
        cache = self._own_stream.free_memory
        self.memory = cache.pop() if cache else Memory()

    def record_stream(self, stream):
        self._other_streams.append(stream)

    def float(self):
        widened = DeviceTensor(self._cuda, torch.float32)
        self._cuda.launch("cast", reads=self.memory, writes=widened.memory)
        return widened

    def free(self):
        """Do what the end of the tensor's life does: hand its memory to the next on its stream.

        The allocator holds it back until the streams named by ``record_stream`` are done with it.
        """
        still_in_use = {self.memory.last_writer, *self.memory.readers}
        for stream in self._other_streams:
            if stream is not self._own_stream and still_in_use & stream.predecessors:
                return
        self._own_stream.free_memory.append(self.memory)


@contextmanager
def installed(monkeypatch):
    """Put a new ``FakeCuda`` in the place of ``torch.cuda``'s streams and graphs."""
    cuda = FakeCuda()
    real_zeros = torch.zeros

    @contextmanager
    def on_stream(stream):
        previous = cuda.current_stream
        cuda.current_stream = stream
        try:
            yield
        finally:
            cuda.current_stream = previous

    def new_graph():
        cuda.graphs.append(Graph(cuda))
        return cuda.graphs[-1]

    def zeros(*size, device=None, **options):
        if device == GPU:
            return cuda.launch("fill")
        return real_zeros(*size, device=device, **options)

    def end_allocating_to_pool(_device, pool):
        cuda.pools_in_capture.discard(pool)

    replacements = {
        "Stream": lambda device=None: Stream(cuda),
        "stream": on_stream,
        "current_stream": lambda device=None: cuda.current_stream,
        "synchronize": lambda device=None: cuda.make_the_host_wait(),
        "CUDAGraph": new_graph,
        "graph_pool_handle": object,
        "current_device": lambda: GPU.index,
        "device": nullcontext,
    }
    with monkeypatch.context() as patch:
        for name, replacement in replacements.items():
            patch.setattr(torch.cuda, name, replacement)
        patch.setattr(torch, "zeros", zeros)
        for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
            patch.setattr(torch._C, name, end_allocating_to_pool, raising=False)
        _forget_cached_cuda_objects()
        try:
            yield cuda
        finally:
            _forget_cached_cuda_objects()


def _forget_cached_cuda_objects():
    transfer._copy_stream.cache_clear()
    torch_compat._find.cache_clear()
