"""Running a trained model in mixed precision, and again in fp32 if that is not finite.

``run`` takes a whole job, such as a validation. ``in_parts_that_fit`` takes one of its batches.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from halfstep.ops.multi_head import without_cudnn
from halfstep.precision.formats import FP32, HALF_DTYPES, Numerics
from halfstep.runtime import distributed, trees
from halfstep.runtime.cuda import graphs
from halfstep.runtime.errors import TrainingError, first_line
from halfstep.runtime.system import memory
from halfstep.runtime.system.console import warn

T = TypeVar("T")

_NOT_FINITE = "a result was not finite"
_OUT_OF_MEMORY = "memory ran out"

_RETRIED_ERRORS = (RuntimeError, TypeError, ValueError)
"""What half precision or a lack of memory can raise. NumPy has no bf16, for one."""

_HALVINGS_BEFORE_DROPPING_GRAPHS = 3
"""Recording a run's CUDA graphs again takes seconds, and so more than smaller batches lose."""


class _Watch:
    """Keeps the largest value of a model's outputs, or NaN, without waiting for the device."""

    def __init__(self) -> None:
        self._largest: dict[torch.device, Tensor] = {}

    def add(self, output: Any) -> None:
        """Look at the floating-point tensors in a tree."""
        for tensor in trees.tensors(output):
            if tensor.is_floating_point() and tensor.numel():
                largest = tensor.detach().max().float()
                earlier = self._largest.get(tensor.device, largest)
                self._largest[tensor.device] = torch.maximum(earlier, largest)

    @property
    def is_finite(self) -> bool:
        """Whether there was neither NaN nor plus infinity. A log-probability may be minus that."""
        return all(largest.item() < math.inf for largest in self._largest.values())


_watches: list[_Watch] = []


class _Attempt(NamedTuple, Generic[T]):
    """A job's result, and what went wrong with it on any process."""

    result: T | None
    trouble: str | None


def run(
    job: Callable[[], T],
    model: nn.Module,
    numerics: Numerics,
    is_finite: Callable[[T], bool] = lambda _result: True,
) -> T:
    """Call ``job``, which uses the model, in these numerics. All processes must call it.

    If memory runs out on a GPU, it is called again without the CUDA graphs of training. If half
    precision raises, or the model's output or the result is not finite, it is called again in fp32.
    """
    device = next(model.parameters()).device
    if device.type != "cuda" and numerics.precision not in HALF_DTYPES:
        with numerics.kernels(model, device):
            return job()

    attempt = _attempt(job, model, numerics, is_finite)  # COLLECTIVE
    if attempt.trouble == _OUT_OF_MEMORY:
        drop_graphs()
        attempt = _attempt(job, model, numerics, is_finite)  # COLLECTIVE
    if attempt.trouble is None:
        return attempt.result  # type: ignore[return-value]  # only trouble leaves it out
    with FP32.kernels(model, device):
        result = job()
    if numerics.precision in HALF_DTYPES:
        warn(f"In {numerics.precision}, {attempt.trouble}, so the model was run again in fp32.")
    return result


def _attempt(
    job: Callable[[], T], model: nn.Module, numerics: Numerics, is_finite: Callable[[T], bool]
) -> _Attempt[T]:
    is_half = numerics.precision in HALF_DTYPES
    device = next(model.parameters()).device
    watch = _Watch()
    result = None
    trouble = None
    try:
        with numerics.kernels(model, device), ExitStack() as stack:
            if is_half:
                stack.enter_context(numerics.forward(device))
                stack.enter_context(without_cudnn())
                stack.enter_context(_watching(model, watch))
            result = job()
        if is_half and not is_finite(result):
            trouble = _NOT_FINITE
    except TrainingError:
        raise
    except _RETRIED_ERRORS as error:
        if memory.is_out_of_memory(error):
            trouble = _OUT_OF_MEMORY
        elif is_half:
            trouble = f'it raised "{first_line(error)}"'
        else:
            raise
    if not watch.is_finite:
        trouble = _NOT_FINITE
    troubles = distributed.current().all_gather(trouble)
    return _Attempt(result, trouble=next(filter(None, troubles), None))


@contextmanager
def _watching(model: nn.Module, watch: _Watch) -> Iterator[None]:
    """Watch the model's output, and that of the head through which transformers decodes."""
    heads = [
        module.get_output_embeddings()  # type: ignore[operator]
        for module in model.modules()
        if hasattr(type(module), "get_output_embeddings")
    ]
    with ExitStack() as stack:
        for module in {model, *heads} - {None}:
            handle = module.register_forward_hook(lambda _module, _args, output: watch.add(output))
            stack.callback(handle.remove)
        _watches.append(watch)
        stack.callback(_watches.pop)
        yield


def gather(own_share: Callable[[], T]) -> list[T]:
    """Give the result of each process's share of a job. All processes must call it.

    If one share raises, this raises on every process, so that ``run`` has them retry together.
    """
    world = distributed.current()
    try:
        outcome = own_share()
    except _RETRIED_ERRORS as error:
        kind = torch.OutOfMemoryError if memory.is_out_of_memory(error) else RuntimeError
        world.all_gather(kind(f"rank {world.rank}: {first_line(error)}"))  # COLLECTIVE
        raise
    results = []
    for outcome_of_rank in world.all_gather(outcome):  # COLLECTIVE
        if isinstance(outcome_of_rank, RuntimeError):
            raise outcome_of_rank
        results.append(outcome_of_rank)
    return results


def are_finite(scores: Mapping[str, float]) -> bool:
    """Tell whether all scores are finite."""
    return all(math.isfinite(score) for score in scores.values())


def checked(output: Tensor) -> Tensor:
    """Have ``run`` look at an output, and make it safe to decode until the job is run again."""
    if not _watches:
        return output
    _watches[-1].add(output)
    return output.nan_to_num(nan=0.0, posinf=0.0, neginf=-math.inf)


@contextmanager
def casting_weights_once() -> Iterator[None]:
    """Let autocast keep its copies of the weights, for a job in which no weight changes."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(True)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def in_parts_that_fit(function: Callable[[Any], T], batch: Any, halvings: int = 0) -> list[T]:
    """Give the function's result for a sequence, or for its parts if a GPU's memory runs out."""
    try:
        return [function(batch)]
    except torch.OutOfMemoryError:
        if len(batch) == 1 and halvings > _HALVINGS_BEFORE_DROPPING_GRAPHS:
            raise
    # Not in the except clause, where the error would keep the batch's tensors alive.
    if halvings == _HALVINGS_BEFORE_DROPPING_GRAPHS:
        drop_graphs()
    middle = (len(batch) + 1) // 2
    results = in_parts_that_fit(function, batch[:middle], halvings + 1)
    if middle < len(batch):
        results += in_parts_that_fit(function, batch[middle:], halvings + 1)
    return results


def drop_graphs() -> None:
    """Free the memory of the CUDA graphs that training has recorded, and records again."""
    graphs.release()
    torch.cuda.empty_cache()
