"""Loops over time as one CUDA graph of a few steps, replayed on fixed buffers.

A step of a recurrence is dozens of kernels, each shorter than the call that launches it. A graph
launches a chunk of steps in one call. On a CPU the same buffers are used, and the code runs as is.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from halfstep.runtime.cuda.capture import Recorder, kernel_settings
from halfstep.runtime.fast_paths import FastPath

GRAPHS = FastPath("CUDA graphs")

CHUNK = 16
"""Steps in a graph: enough work to hide the copies around it, and quick to record."""

_MOST_GRAPHS = 512
_ALIGNMENT = 512

Tensors = dict[str, Tensor]
Body = Callable[..., Tensors]


def in_chunks(time: int) -> int:
    return -(-time // CHUNK) * CHUNK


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
    chunks = {name: x.split(CHUNK) for name, x in sequences.items() if x is not None}
    first = {name: parts[0] for name, parts in chunks.items()}
    [time] = {len(x) for x in sequences.values() if x is not None}
    if time != in_chunks(time):
        raise ValueError(f"{time} steps are no multiple of {CHUNK}")
    once = {name: x for name, x in fixed.items() if isinstance(x, Tensor)} | state
    settings = {name: x for name, x in {**fixed, **sequences}.items() if not isinstance(x, Tensor)}
    with torch.no_grad(), torch.autocast(next(iter(first.values())).device.type, enabled=False):
        graph = _graph(body, settings, once | first, state)
        _copy(graph.inputs, once)
        whole = {name: x.new_empty(time, *x.shape[1:]) for name, x in graph.outputs.items()}
        results = {name: x.split(CHUNK) for name, x in whole.items()}
        for at in range(time // CHUNK)[:: -1 if reverse else 1]:
            _copy(graph.inputs, {name: parts[at] for name, parts in chunks.items()})
            graph.replay()
            _copy({name: parts[at] for name, parts in results.items()}, graph.outputs)
        return whole | {name: graph.inputs[name].clone() for name in state}


def release() -> None:
    """Drop all graphs and their memory. They are recorded again when needed."""
    _arenas.clear()


@dataclass(frozen=True)
class _Graph:
    inputs: Tensors
    outputs: Tensors
    replay: Callable[[], object]


class _Arena:
    """The buffers of all graphs on a device overlap, since none outlives its ``scan``. So many
    shapes take no more memory than the largest."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.recorder, self.graphs = Recorder(device), dict[Hashable, _Graph]()


_arenas: dict[torch.device, _Arena] = {}


def _copy(into: Tensors, sources: Tensors) -> None:
    for name, source in sources.items():
        into[name].copy_(source)


def _graph(
    body: Body, settings: Mapping[str, Hashable], given: Tensors, carried: Collection[str]
) -> _Graph:
    device = next(iter(given.values())).device
    shapes = tuple((name, x.shape, x.dtype) for name, x in given.items())
    key = body, tuple(settings.items()), shapes, tuple(carried), kernel_settings()
    if device in _arenas and (known := _arenas[device].graphs.get(key)):
        return known
    record = partial(_record, partial(body, **settings), given, carried, device)
    graph = None
    with suppress(torch.OutOfMemoryError):
        graph = record()
    if graph is None:
        torch.cuda.empty_cache()  # which the allocator does by itself, except during a capture
        graph = record()
    _arenas[device].graphs[key] = graph
    return graph


def _record(body: Body, given: Tensors, carried: Collection[str], device: torch.device) -> _Graph:
    def work() -> None:
        found = body(**inputs)
        _copy(outputs, {name: found[name] for name in outputs})
        _copy(inputs, {name: found[name] for name in carried})

    try:
        # What is made for a vocoder may serve a training step next. A tracer's own operations do
        # not belong in a graph.
        with torch.inference_mode(False), torch.no_grad(), _disable_current_modes():
            sample = body(**{name: x.contiguous().clone() for name, x in given.items()})
            results = {name: x for name, x in sample.items() if name not in carried}
            inputs, outputs = _buffers(device, given, results)
            _copy(inputs, given)
            return _Graph(inputs, outputs, _arenas[device].recorder.record(work))
    except BaseException:
        release()
        raise


def _buffers(device: torch.device, *groups: Tensors) -> list[Tensors]:
    """Room for tensors like these, in an arena that is replaced if it is too small or full."""
    sizes = [-(-x.nbytes // _ALIGNMENT) * _ALIGNMENT for group in groups for x in group.values()]
    starts, needed = itertools.accumulate(sizes, initial=0), sum(sizes)
    size = len(_arenas[device].memory) if device in _arenas else 0
    if size < needed or len(_arenas[device].graphs) >= _MOST_GRAPHS:
        _arenas.pop(device, None)
        _arenas[device] = _Arena(size if size >= needed else needed + needed // 2, device)
    memory = _arenas[device].memory

    def like(x: Tensor) -> Tensor:
        return memory.narrow(0, next(starts), x.nbytes).view(x.dtype).view(x.shape)

    return [{name: like(x) for name, x in group.items()} for group in groups]
