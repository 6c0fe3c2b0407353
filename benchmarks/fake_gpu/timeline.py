"""CUDA's rules for streams, events, memory and graphs, and a count of what the host asks for.

The model tracks which kernels are certain to have finished before which, and raises ``Race`` where
a GPU could run two in either order. It raises ``RuntimeError`` where CUDA would. So code passes in
whatever order it makes its calls, as long as that order is correct.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

_FILE_OF_LAUNCH = "runtime/cuda/kernels.py"


class Race(AssertionError):
    """Two users of the same memory are not ordered, and one of them writes it."""


class Call(NamedTuple):
    """An operator, a Triton kernel or a graph, with the function that asked for it."""

    name: str
    caller: str

    def __str__(self) -> str:
        return f"{self.name} in {self.caller}"


@dataclass
class Counts:
    """What the host has asked of the device."""

    host_calls: list[Call] = field(default_factory=list)
    """Operators, Triton kernels and graphs that the host launched. No views or allocations."""
    waits: list[Call] = field(default_factory=list)
    kernels: list[Call] = field(default_factory=list)
    """Operators and Triton kernels that ran, in graphs or outside. A real one may be several."""


class Kernel(NamedTuple):
    """The ``number``-th piece of work on a stream."""

    call: Call
    stream: "Stream"
    number: int


Clock = dict["Stream", int]
"""For each stream, how many of its kernels are certain to have finished."""


@dataclass(eq=False)
class Block:
    """A place in the GPU's memory. When a tensor dies, the next one on its stream gets it."""

    last_writer: Kernel | None = None
    readers: dict["Stream", Kernel] = field(default_factory=dict)
    """The last on each stream, since the last write."""
    generation: int = 0
    """How often it has been freed."""


class Work(NamedTuple):
    """What a kernel does."""

    call: Call
    reads: Sequence[Block] = ()
    writes: Sequence[Block] = ()
    compute: Callable[[], None] | None = None


class Stream:
    """Runs its own kernels in order, and those of other streams first only where it has waited."""

    def __init__(self, timeline: "Timeline") -> None:
        self._timeline = timeline
        self.clock: Clock = {self: 0}
        self.free_blocks: list[Block] = []
        self.has_cublas_workspace = False

    def wait_stream(self, stream: "Stream") -> None:
        """As ``torch.cuda.Stream``'s."""
        _advance(self.clock, stream.clock)

    def wait_event(self, event: "Event") -> None:
        """As ``torch.cuda.Stream``'s."""
        _advance(self.clock, event.clock)

    def record_event(self, event: "Event | None" = None) -> "Event":
        """As ``torch.cuda.Stream``'s."""
        event = event or Event(self._timeline)
        event.record(self)
        return event

    def synchronize(self) -> None:
        """As ``torch.cuda.Stream``'s."""
        self._timeline.wait("Stream.synchronize", self.clock)


class Event:
    """A point in a stream. The device passes it no sooner than the host waits for that."""

    def __init__(self, timeline: "Timeline") -> None:
        self._timeline = timeline
        self.clock: Clock = {}

    def record(self, stream: Stream | None = None) -> None:
        """As ``torch.cuda.Event``'s."""
        self.clock = dict((stream or self._timeline.current_stream).clock)

    def wait(self, stream: Stream | None = None) -> None:
        """As ``torch.cuda.Event``'s."""
        (stream or self._timeline.current_stream).wait_event(self)

    def synchronize(self) -> None:
        """As ``torch.cuda.Event``'s. It counts as a wait unless an earlier one has covered it."""
        if not self.query():
            self._timeline.wait("Event.synchronize", self.clock)

    def query(self) -> bool:
        """As ``torch.cuda.Event``'s."""
        finished = self._timeline.finished
        return all(finished.get(stream, 0) >= number for stream, number in self.clock.items())

    def elapsed_time(self, end_event: "Event") -> float:
        """Give a microsecond for each kernel in between, in milliseconds."""
        return (sum(end_event.clock.values()) - sum(self.clock.values())) / 1000


class Graph:
    """Takes the kernels that are launched during its capture, and runs them only on ``replay``."""

    def __init__(self, timeline: "Timeline") -> None:
        self._timeline = timeline
        self.work: list[Work] = []
        self.own_blocks: set[Block] = set()
        """Those that were allocated during the capture, which its pool keeps."""
        self.is_rejected = False
        self._is_recorded = False
        self._borrowed_blocks: dict[Block, tuple[int, Call]] = {}

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        """As ``torch.cuda.CUDAGraph``'s."""
        timeline = self._timeline
        if timeline.current_stream is timeline.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        if timeline.open_capture:
            raise RuntimeError("another capture is still open")
        self.stream = timeline.current_stream
        self.memory_pool = pool or object()
        self.error_mode = capture_error_mode
        timeline.open_capture = self
        timeline.pools_in_capture.add(self.memory_pool)
        timeline.pool_users[self.memory_pool] += 1
        timeline.generator_is_in_capture = True

    def capture_end(self) -> None:
        """As ``torch.cuda.CUDAGraph``'s."""
        timeline = self._timeline
        if timeline.open_capture is not self or timeline.current_stream is not self.stream:
            raise RuntimeError("a capture must end on the stream that it began on")
        timeline.open_capture = None
        if self.is_rejected:  # PyTorch raises before it tells its allocator and its generator
            raise RuntimeError("operation failed due to a previous error during capture")
        timeline.pools_in_capture.discard(self.memory_pool)
        timeline.generator_is_in_capture = False
        timeline.captures += 1
        self._is_recorded = True

    def reset(self) -> None:
        """As ``torch.cuda.CUDAGraph``'s."""
        if self._is_recorded:  # so a rejected capture stays a user of its pool
            self._timeline.pool_users[self.memory_pool] -= 1
        self._is_recorded = False
        self.work = []
        self._borrowed_blocks.clear()

    def add(self, work: Work) -> None:
        """Record a kernel."""
        self.work.append(work)
        for block in (*work.reads, *work.writes):
            if block not in self.own_blocks:
                self._borrowed_blocks.setdefault(block, (block.generation, work.call))

    def replay(self) -> None:
        """As ``torch.cuda.CUDAGraph``'s. A graph keeps alive no tensor that is older than it."""
        for block, (generation, call) in self._borrowed_blocks.items():
            if block.generation != generation:
                raise Race(f"'{call}' is replayed on a tensor that was freed after the capture")
        self._timeline.counts.host_calls.append(Call("CUDAGraph.replay", caller()))
        for work in self.work:
            self._timeline.run(work)


class Timeline:
    """One GPU's streams, and the order of the work on them."""

    def __init__(self) -> None:
        self.default_stream = Stream(self)
        self.current_stream = self.default_stream
        self.finished: Clock = {}
        """What the host has waited for."""
        self.counts = Counts()
        self.captures = 0
        """How many graphs have been recorded."""
        self.open_capture: Graph | None = None
        self.pools_in_capture: set[object] = set()
        self.pool_users: Counter[object] = Counter()
        """A pool's memory can be freed only once it has none."""
        self.generator_is_in_capture = False
        self._launched: Clock = {}
        self._after_kernels: list[tuple[Kernel, Callable[[], None]]] = []

    @contextmanager
    def on_stream(self, stream: Stream) -> Iterator[None]:
        """As ``torch.cuda.stream``."""
        previous = self.current_stream
        self.current_stream = stream
        try:
            yield
        finally:
            self.current_stream = previous

    def allocate(self) -> Block:
        """Take a block from the cache of the current stream, or from the pool of the capture."""
        if self.open_capture:
            block = Block()
            self.open_capture.own_blocks.add(block)
            return block
        free_blocks = self.current_stream.free_blocks
        return free_blocks.pop() if free_blocks else Block()

    def launch(self, work: Work) -> None:
        """Queue a kernel on the current stream, or add it to the open capture."""
        if self.open_capture is None:
            self.counts.host_calls.append(work.call)
            self.run(work)
        elif self.current_stream is self.open_capture.stream:
            self.open_capture.add(work)
        else:
            self.reject_capture(f"'{work.call}' on another stream")

    def run(self, work: Work) -> None:
        """Put a kernel at the end of the current stream, and compute it at once."""
        stream = self.current_stream
        for block in (*work.reads, *work.writes):
            self._require_order(block.last_writer, work.call)
        for block in work.writes:
            for reader in block.readers.values():
                self._require_order(reader, work.call)

        stream.clock[stream] += 1
        kernel = Kernel(work.call, stream, stream.clock[stream])
        self._launched[stream] = kernel.number
        for block in work.reads:
            block.readers[stream] = kernel
        for block in work.writes:
            block.last_writer = kernel
            block.readers = {}
        self.counts.kernels.append(work.call)
        if work.compute:
            work.compute()

    def when_finished(self, action: Callable[[], None]) -> None:
        """Do something once the host has waited for the last kernel on the current stream."""
        stream = self.current_stream
        self._after_kernels.append((Kernel(Call("", ""), stream, stream.clock[stream]), action))

    def wait(self, name: str, clock: Clock | None = None) -> None:
        """Make the host wait for the kernels up to a clock, or for all. No capture may."""
        call = Call(name, caller())
        if self.open_capture:
            self.reject_capture(f"waiting for the device, as '{call}' does,")
        self.counts.waits.append(call)
        _advance(self.finished, self._launched if clock is None else clock)
        pending = self._after_kernels
        self._after_kernels = []
        for kernel, action in pending:
            if self.finished.get(kernel.stream, 0) >= kernel.number:
                action()
            else:
                self._after_kernels.append((kernel, action))

    def reject_capture(self, what: str) -> None:
        """Spoil the open capture, and raise as CUDA does."""
        assert self.open_capture
        self.open_capture.is_rejected = True
        raise RuntimeError(f"{what} is not permitted when a stream is capturing")

    def _require_order(self, earlier: Kernel | None, call: Call) -> None:
        if earlier is None or earlier.stream is self.current_stream:
            return
        for clock in (self.current_stream.clock, self.finished):
            if clock.get(earlier.stream, 0) >= earlier.number:
                return
        raise Race(f"'{call}' may start before '{earlier.call}' has finished")


def caller() -> str:
    """Name the autograd node that is running, or else the innermost function of halfstep."""
    node = torch._C._current_autograd_node()
    if node is not None:
        return node.name()
    frame = sys._getframe(1)
    while frame:
        file = frame.f_code.co_filename
        if "/src/halfstep/" in file and not file.endswith(_FILE_OF_LAUNCH):
            return frame.f_code.co_qualname
        frame = frame.f_back
    return "the caller"


def _advance(clock: Clock, other: Clock) -> None:
    for stream, number in list(other.items()):
        clock[stream] = max(clock.get(stream, 0), number)
