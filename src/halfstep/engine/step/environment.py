"""What is switched on around a pass: its kernels and fast paths, and its memory limit."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.utils.deterministic

from halfstep.engine.step.activation_checkpointing import recomputing
from halfstep.engine.step.attempt import Attempt
from halfstep.engine.step.half_weights import HALF_WEIGHTS
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.trainable import Trainable
from halfstep.precision.tracing import Tracer
from halfstep.runtime import cpu_compilation, fast_paths
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.system import memory


def configure_cuda(device: torch.device, memory_limit: int | None, deterministic: bool) -> None:
    """Make the settings that CUDA takes for the whole process, and not for one pass."""
    if deterministic:
        make_cublas_deterministic()
    if memory_limit:
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(memory_limit / total_bytes, 1.0), device)


def make_cublas_deterministic() -> None:
    """Set cuBLAS's workspace. PyTorch reads that only once, at the process's first GPU matmul."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@contextmanager
def configured(
    trainable: Trainable, config: PassConfig, tracer: Tracer | None, deterministic: bool
) -> Iterator[None]:
    """Make the model compute as ``config`` says, in the forward and the backward pass alike."""
    model = trainable.model
    device = trainable.device
    paths = _usable_paths(config, tracer)
    with ExitStack() as stack:
        if fast_paths.COMPILED.name in paths and fast_paths.are_chosen_by_rule(device):
            stack.enter_context(cpu_compilation.active())
        if deterministic and device.type == "cuda":
            stack.enter_context(deterministic_kernels())
        stack.enter_context(config.numerics.kernels(model, device))
        if tracer:
            stack.enter_context(tracer.following(model))
        if config.paths:
            stack.enter_context(fast_paths.enabled(paths))
        if config.recompute:
            stack.enter_context(recomputing(model, device))
        yield


def _usable_paths(config: PassConfig, tracer: Tracer | None) -> frozenset[str]:
    """Return the config's fast paths, but for those that its other settings rule out."""
    paths = config.paths
    if tracer or config.pins:
        # Compiled code would not notice that a module inside it is traced or pinned.
        paths -= {fast_paths.COMPILED.name}
    if tracer:
        # It must see every operator, and each weight's cast in the module that reads the weight.
        paths -= {GRAPHS.name, HALF_WEIGHTS.name}
    if config.recompute:
        # Recomputing a block rewinds the random generator, which a capture does not allow.
        paths -= {GRAPHS.name}
    return paths


@contextmanager
def accounting_for_memory(
    trainable: Trainable, attempt: Attempt, limit: int | None, measure: bool
) -> Iterator[None]:
    """Hold a pass to the memory limit, and if asked, write its peak into ``attempt``.

    The optimizer state that the first update will allocate counts as taken already.
    """
    device = trainable.device
    if device.type == "cuda":  # whose allocator keeps the limit
        reserved_bytes = trainable.future_state_bytes()
        if reserved_bytes:
            _held_until_exit = torch.empty(reserved_bytes, dtype=torch.uint8, device=device)
        if measure:
            torch.cuda.reset_peak_memory_stats(device)
        yield
        if measure:
            attempt.peak_bytes = torch.cuda.max_memory_allocated(device)
    elif limit or measure:
        counter = memory.MemoryCounter(trainable.resident_bytes(), limit)
        with counter:
            yield
        attempt.peak_bytes = counter.peak
    else:
        yield


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Let PyTorch and cuDNN use deterministic kernels only."""
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    was_benchmarking = torch.backends.cudnn.benchmark
    was_filling = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    # It would write each new tensor twice, which helps only code that reads what it never wrote.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic)
        torch.backends.cudnn.benchmark = was_benchmarking
        torch.utils.deterministic.fill_uninitialized_memory = was_filling  # type: ignore[attr-defined]
