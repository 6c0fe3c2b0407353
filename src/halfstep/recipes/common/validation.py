"""Sharing validation batches among processes, so that scores do not depend on their number."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from torch import nn

from halfstep.precision import inference
from halfstep.runtime import distributed
from halfstep.runtime.system.console import track

BatchT = TypeVar("BatchT")
ResultT = TypeVar("ResultT")

_LARGER_ON_A_GPU = 10


class LossSum(NamedTuple):
    """A batch's summed loss, and how many frames or samples it is summed over."""

    total: float
    terms: int


def batch_factor(model: nn.Module) -> int:
    """Give the factor on a CPU's batch size for inference. On a GPU a batch costs its launches."""
    return _LARGER_ON_A_GPU if next(model.parameters()).is_cuda else 1


def map_over_processes(
    function: Callable[[BatchT], ResultT], batches: Sequence[BatchT], progress: str | None = None
) -> list[ResultT]:
    """Apply a function to each batch on one of the processes, and give all results, in order.

    Every process calls this with the same batches. They must not depend on the number of
    processes, or the scores would too. One that does not fit in a GPU's memory is split, and has
    a result for each part. ``progress`` is the title of a progress bar.
    """
    world = distributed.current()
    own_batches = batches[world.rank :: world.size]

    def run_own_batches() -> list[list[ResultT]]:
        batches = track(own_batches, len(own_batches), progress) if progress else own_batches
        return [inference.in_parts_that_fit(function, batch) for batch in batches]

    results_by_rank = inference.gather(run_own_batches)
    results = []
    for index in range(len(batches)):
        position, rank = divmod(index, world.size)
        results += results_by_rank[rank][position]
    return results


def mean_loss(sums: Iterable[LossSum]) -> float:
    """Give the mean loss of several batches. Their order does not change its rounding."""
    total, terms = np.sum(sorted(sums), axis=0)
    return float(total / terms)
