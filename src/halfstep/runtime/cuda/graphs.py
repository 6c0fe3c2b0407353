"""Loops over time as one CUDA graph of a few steps, replayed on fixed buffers.

A step of a recurrence is dozens of kernels, each shorter than the call that launches it. A graph
launches a chunk of steps in one call. On a CPU the same buffers are used, and the code runs as is.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from halfstep.runtime.cuda.capture import Recorder, kernel_settings
from halfstep.runtime.cuda.shapes import round_up
from halfstep.runtime.fast_paths import FastPath
from halfstep.runtime.torch_compat import without_operator_hooks

GRAPHS = FastPath("CUDA graphs")

CHUNK = 16
"""Steps in a graph: enough work to hide the copies around it, and quick to record."""

_MAX_GRAPHS_PER_ARENA = 512
_ALIGNMENT_BYTES = 512

Tensors = dict[str, Tensor]
Body = Callable[..., Tensors]


def round_up_to_chunks(time: int) -> int:
    """Round a number of steps up to a whole number of chunks."""
    return round_up(time, CHUNK)


def scan(
    body: Body,
    fixed: Mapping[str, Hashable],
    state: Tensors,
    sequences: Mapping[str, Tensor | None],
    reverse: bool = False,
) -> Tensors:
    """Run ``body(**fixed, **state, **chunk)`` on each chunk of ``(time, ...)`` sequences.

    What it returns under a name of the state is the next chunk's state. All else is
    ``(CHUNK, ...)``, and is joined along time. The result has both. ``time`` is a multiple of
    ``CHUNK``. The body runs without autograd and autocast. It may overwrite its chunk, must depend
    on its arguments alone, and must neither wait for the device nor draw random numbers.
    """
    present = {name: x for name, x in sequences.items() if x is not None}
    [time] = {len(x) for x in present.values()}
    if time != round_up_to_chunks(time):
        raise ValueError(f"{time} steps are no multiple of {CHUNK}")
    input_chunks = _split_into_chunks(present)
    first_chunk = _chunk_at(input_chunks, 0)
    device = next(iter(first_chunk.values())).device

    # Tensors are copied into the graph's buffers. Any other argument is a constant of the graph.
    copied_once = {name: x for name, x in fixed.items() if isinstance(x, Tensor)} | state
    arguments = {**fixed, **sequences}
    constants = {name: x for name, x in arguments.items() if not isinstance(x, Tensor)}

    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        graph = _cached_graph(body, constants, copied_once | first_chunk, state_names=state.keys())
        _copy(graph.inputs, copied_once)
        outputs = {name: x.new_empty(time, *x.shape[1:]) for name, x in graph.outputs.items()}
        output_chunks = _split_into_chunks(outputs)
        indices = range(time // CHUNK)
        for index in reversed(indices) if reverse else indices:
            _copy(graph.inputs, _chunk_at(input_chunks, index))
            graph.replay()
            _copy(_chunk_at(output_chunks, index), graph.outputs)
        final_state = {name: graph.inputs[name].clone() for name in state}
        return outputs | final_state


class Holder(Protocol):
    """Something that keeps recorded graphs."""

    def release(self) -> bool:
        """Drop them with their memory, and return whether there were any."""


_holders: WeakSet[Holder] = WeakSet()


def register(holder: Holder) -> None:
    """Let ``release`` reach the holder's graphs, for as long as the holder lives."""
    _holders.add(holder)


def release() -> bool:
    """Drop all graphs and their memory, and return whether there were any.

    They are recorded again when needed.
    """
    _arenas.clear()
    had_graphs = [holder.release() for holder in _holders]
    return any(had_graphs)


def _split_into_chunks(sequences: Tensors) -> dict[str, tuple[Tensor, ...]]:
    return {name: x.split(CHUNK) for name, x in sequences.items()}


def _chunk_at(chunks: dict[str, tuple[Tensor, ...]], index: int) -> Tensors:
    return {name: parts[index] for name, parts in chunks.items()}


def _copy(targets: Tensors, sources: Tensors) -> None:
    for name, source in sources.items():
        targets[name].copy_(source)


@dataclass(frozen=True)
class _Graph:
    """A recorded body with its buffers. A replay leaves the next state in ``inputs``."""

    inputs: Tensors
    outputs: Tensors
    replay: Callable[[], object]


class _Arena:
    """All graphs on one device, and the block of memory that holds their buffers.

    The buffers of different graphs overlap, since none is needed after its ``scan``. So many
    shapes take no more memory than the largest.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.recorder = Recorder(device)
        self.graphs: dict[Hashable, _Graph] = {}


_arenas: dict[torch.device, _Arena] = {}


def _cached_graph(
    body: Body, constants: Mapping[str, Hashable], inputs: Tensors, state_names: Collection[str]
) -> _Graph:
    """Return the graph of the body for inputs like these. Record it if there is none yet."""
    device = next(iter(inputs.values())).device
    shapes = tuple((name, x.shape, x.dtype) for name, x in inputs.items())
    key = (body, tuple(constants.items()), shapes, tuple(state_names), kernel_settings())
    graph = _arenas[device].graphs.get(key) if device in _arenas else None
    if graph is not None:
        return graph

    bound_body = partial(body, **constants)
    with suppress(torch.OutOfMemoryError):
        graph = _record(bound_body, inputs, state_names, device)
    if graph is None:  # not in an except clause, where the error would keep tensors alive
        torch.cuda.empty_cache()  # which the allocator does by itself, except during a capture
        graph = _record(bound_body, inputs, state_names, device)
    _arenas[device].graphs[key] = graph
    return graph


def _record(
    body: Body, inputs: Tensors, state_names: Collection[str], device: torch.device
) -> _Graph:
    """Run the body once to learn the shapes of its outputs, then record it on new buffers."""

    def run_on_buffers() -> None:
        results = body(**input_buffers)
        _copy(output_buffers, {name: results[name] for name in output_buffers})
        _copy(input_buffers, {name: results[name] for name in state_names})

    try:
        # Not in inference mode: what is made for a vocoder may serve a training step next. And a
        # tracer's own operations do not belong in a graph.
        with torch.inference_mode(False), torch.no_grad(), without_operator_hooks():
            sample = body(**{name: x.contiguous().clone() for name, x in inputs.items()})
            outputs = {name: x for name, x in sample.items() if name not in state_names}
            input_buffers, output_buffers = _allocate_like(device, inputs, outputs)
            _copy(input_buffers, inputs)
            replay = _arenas[device].recorder.record(run_on_buffers)
            return _Graph(input_buffers, output_buffers, replay)
    except BaseException:
        release()
        raise


def _allocate_like(device: torch.device, *groups: Tensors) -> list[Tensors]:
    """Lay out a buffer for each of these tensors, one after another, in the device's arena."""
    needed_bytes = sum(_aligned_bytes(x) for group in groups for x in group.values())
    memory = _arena_with_room(device, needed_bytes).memory
    offset = 0
    buffer_groups = []
    for group in groups:
        buffers = {}
        for name, x in group.items():
            buffers[name] = memory.narrow(0, offset, x.nbytes).view(x.dtype).view(x.shape)
            offset += _aligned_bytes(x)
        buffer_groups.append(buffers)
    return buffer_groups


def _aligned_bytes(x: Tensor) -> int:
    return round_up(x.nbytes, _ALIGNMENT_BYTES)


def _arena_with_room(device: torch.device, needed_bytes: int) -> _Arena:
    """Return the device's arena. One that is too small or has too many graphs is replaced."""
    size = len(_arenas[device].memory) if device in _arenas else 0
    if size < needed_bytes:
        size = needed_bytes + needed_bytes // 2  # with room to grow
    elif len(_arenas[device].graphs) < _MAX_GRAPHS_PER_ARENA:
        return _arenas[device]
    _arenas.pop(device, None)  # first, so that the new one can take its memory
    _arenas[device] = _Arena(size, device)
    return _arenas[device]
