"""Putting the fake GPU in the place of ``torch.cuda`` and of Triton's launches."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock
from weakref import WeakSet

import torch
import torch._dynamo  # which would else be imported, and keep fakes, in the first operator
from torch import Tensor

from fake_gpu import device, fused
from fake_gpu.operators import Dispatcher
from fake_gpu.tensors import GPU
from fake_gpu.timeline import Counts, Event, Graph, Stream, Timeline
from halfstep.runtime.cuda import graphs, kernels

_PROPERTIES = SimpleNamespace(
    name="Fake GPU", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132
)
_CachedFunction = type(functools.cache(print))
_MEMORY_STATISTICS = ("allocated", "reserved")


@dataclass(frozen=True)
class FakeGpu:
    """What a test can ask of the installed GPU."""

    timeline: Timeline
    dispatcher: Dispatcher

    @property
    def captures(self) -> int:
        """How many graphs have been recorded."""
        return self.timeline.captures

    @contextmanager
    def counting(self) -> Iterator[Counts]:
        """Count what the host asks for inside the block."""
        self.timeline.counts = Counts()
        try:
            yield self.timeline.counts
        finally:
            self.timeline.counts = Counts()


@contextmanager
def installed(computes: bool = True) -> Iterator[FakeGpu]:
    """Give this thread a GPU, ``cuda:0``. Its tensors are of no use after the block."""
    timeline = Timeline()
    dispatcher = Dispatcher(timeline, computes)

    def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        def interpret(values: tuple[Any, ...], keyword_values: tuple[Any, ...]) -> None:
            kernel[grid](*values, **dict(zip(constants, keyword_values, strict=True)))

        tensors = [x for x in (*arguments, *constants.values()) if isinstance(x, Tensor)]
        if not all(x.is_cuda for x in tensors):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        both = (arguments, tuple(constants.values()))
        dispatcher.launch(kernel.fn.__name__, interpret, both, changed=tensors)

    def stop_allocating(_device: int, pool: object) -> None:
        if pool not in timeline.pools_in_capture:
            raise RuntimeError("no capture is allocating to this pool")
        timeline.pools_in_capture.remove(pool)

    def release_pool(_device: int, pool: object) -> None:
        timeline.pool_users[pool] -= 1

    with ExitStack() as stack:

        def patch(owner: object, name: str, replacement: object) -> None:
            stack.enter_context(mock.patch.object(owner, name, replacement, create=True))

        stack.enter_context(device.plugged_in())
        stack.enter_context(fused.registered(dispatcher))
        for name, replacement in _cuda_functions(timeline, dispatcher.generator).items():
            patch(torch.cuda, name, replacement)
        for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
            patch(torch._C, name, stop_allocating)
        patch(torch._C, "_cuda_releasePool", release_pool)
        patch(kernels, "launch", launch)
        patch(graphs, "_holders", WeakSet())  # its graphs may outlive it, as garbage
        patch(torch.backends.cudnn, "is_acceptable", lambda _tensor: False)
        patch(torch.backends.cudnn, "version", lambda: None)
        patch(torch.utils._python_dispatch, "_disable_current_modes", _keeping(dispatcher))

        # ``torch.tensor(..., device="cuda")`` would copy behind the dispatcher's back.
        stack.enter_context(
            _setting(torch._C._only_lift_cpu_tensors, torch._C._set_only_lift_cpu_tensors)
        )
        # ``Module.to`` would otherwise make new parameters, and so untie weights.
        future = torch.__future__
        get_swap = future.get_swap_module_params_on_conversion
        stack.enter_context(_setting(get_swap, future.set_swap_module_params_on_conversion))

        _forget_cached_cuda_objects()
        stack.callback(_forget_cached_cuda_objects)
        stack.enter_context(dispatcher)
        yield FakeGpu(timeline, dispatcher)


def _cuda_functions(timeline: Timeline, generator: torch.Generator) -> dict[str, object]:
    """Give what stands in for each name of ``torch.cuda``."""

    def giving(result: object) -> Callable[..., object]:
        return lambda *_args, **_kwargs: result

    functions = {
        "_lazy_init": giving(None),
        "_initialized": True,
        "init": giving(None),
        "is_available": giving(True),
        "is_bf16_supported": giving(True),
        "device_count": giving(1),
        "current_device": giving(GPU.index),
        "set_device": giving(None),
        "device": nullcontext,
        "get_device_name": giving(_PROPERTIES.name),
        "get_device_capability": giving((_PROPERTIES.major, _PROPERTIES.minor)),
        "get_device_properties": giving(_PROPERTIES),
        "mem_get_info": giving((_PROPERTIES.total_memory, _PROPERTIES.total_memory)),
        "empty_cache": giving(None),
        "reset_peak_memory_stats": giving(None),
        "get_per_process_memory_fraction": giving(1.0),
        "set_per_process_memory_fraction": giving(None),
        "default_generators": (generator,),
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
        "Stream": _class_on(timeline, Stream),
        "Event": _class_on(timeline, Event),
        "CUDAGraph": _class_on(timeline, Graph),
        "stream": timeline.on_stream,
        "current_stream": lambda device=None: timeline.current_stream,
        "default_stream": giving(timeline.default_stream),
        "synchronize": lambda device=None: timeline.wait("torch.cuda.synchronize"),
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: timeline.open_capture is not None,
    }
    for statistic in _MEMORY_STATISTICS:
        functions[f"memory_{statistic}"] = giving(0)
        functions[f"max_memory_{statistic}"] = giving(0)
    return functions


def _class_on(timeline: Timeline, base: type) -> type:
    """Give a class that takes the real one's arguments. Annotations need it to be a class."""

    class OnTimeline(base):
        def __init__(self, *_args: object, **_kwargs: object) -> None:
            super().__init__(timeline)

    return OnTimeline


def _keeping(dispatcher: Dispatcher) -> Callable[[], Any]:
    """Give a ``_disable_current_modes`` that leaves the GPU on."""
    disable_modes = torch.utils._python_dispatch._disable_current_modes

    @contextmanager
    def disable_other_modes() -> Iterator[None]:
        with disable_modes() as modes, dispatcher if dispatcher in modes else nullcontext():
            yield

    return disable_other_modes


@contextmanager
def _setting(read: Callable[[], bool], write: Callable[[bool], None]) -> Iterator[None]:
    previous = read()
    write(True)
    try:
        yield
    finally:
        write(previous)


def _forget_cached_cuda_objects() -> None:
    """Empty halfstep's caches, in which one GPU's streams and tensors would reach the next."""
    for name, module in list(sys.modules.items()):
        if name.startswith("halfstep."):
            for value in vars(module).values():
                if isinstance(value, _CachedFunction):
                    value.cache_clear()
