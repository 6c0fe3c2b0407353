"""Sharing validation batches among processes, so that scores do not depend on their number."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from halfstep.runtime import distributed

BatchT = TypeVar("BatchT")
ResultT = TypeVar("ResultT")


class LossSum(NamedTuple):
    """A batch's summed loss, and how many frames or samples it is summed over."""

    total: float
    terms: int


def map_over_processes(
    function: Callable[[BatchT], ResultT], batches: Sequence[BatchT]
) -> list[ResultT]:
    """Apply a function to each batch on one of the processes, and give all results, in order.

    Every process calls this with the same batches. They must not depend on the number of
    processes, or the scores would too.
    """
    world = distributed.current()
    own_results = [function(batch) for batch in batches[world.rank :: world.size]]
    results_by_rank = world.all_gather(own_results)
    results = []
    for index in range(len(batches)):
        position, rank = divmod(index, world.size)
        results.append(results_by_rank[rank][position])
    return results


def mean_loss(sums: Iterable[LossSum]) -> float:
    """Give the mean loss of several batches. Their order does not change its rounding."""
    total, terms = np.sum(sorted(sums), axis=0)
    return float(total / terms)
