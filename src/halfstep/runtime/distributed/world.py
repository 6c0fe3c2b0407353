"""The few collectives that keep the ranks of a job in step."""

import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.runtime import joining, torch_compat
from halfstep.runtime.distributed.connections import Connections
from halfstep.runtime.errors import UsageError

T = TypeVar("T")

_BUCKET_BYTES = 32 * 2**20
MAX_BUCKETS_IN_FLIGHT = 2

_MOST_RANKS_IN_A_RING = 4
"""gloo's all-reduce takes 2(n - 1) hops in a row. More ranks gather up a tree, and broadcast."""
_FEW_NUMBERS = 7
"""Up to this many are padded to one size, so that ranks which are out of step can notice."""


class World(Connections):
    """All processes of the job. With one process every collective returns at once.

    Decisions travel over gloo, on the host, also when gradients travel over NCCL: a rank whose
    GPU is out of memory can still vote, and a time-out is an exception rather than an abort.
    """

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        host_group: "dist.ProcessGroup | None" = None,
        long_wait_group: "dist.ProcessGroup | None" = None,
        branches: Sequence[joining.Branch] = (),
    ) -> None:
        """All groups use gloo. ``long_wait_group`` has no time-out to speak of."""
        super().__init__(rank, size, host_group, long_wait_group, branches)
        self.block_id = b""
        """Inside ``main_process_first``, a random name that all ranks share."""
        self.has_waiting_ranks = False
        """Whether this is rank 0 inside ``main_process_first``."""

    def all_reduce_sum(self, values: Sequence[float]) -> list[float]:
        """Sum a few numbers element by element over the ranks, in float64, on the host."""
        if self.size == 1:
            return list(values)
        if len(values) > _FEW_NUMBERS:
            return self._sum(values)
        padding = [0] * (_FEW_NUMBERS - len(values))
        *sums, callers = self._sum([*values, *padding, bool(self._joint_call)])
        if 0 < callers < self.size:
            self._refuse_lone_call()
        return sums[: len(values)]

    def _sum(self, values: Sequence[float]) -> list[float]:
        group = self._host_group
        sums = torch.tensor(values, dtype=torch.float64)
        with self.reporting_lost_ranks():
            if self.size <= _MOST_RANKS_IN_A_RING:
                self._wait(dist.all_reduce(sums, group=group, async_op=True))
                return sums.tolist()
            for branch, ranks in self._branches:
                by_rank = sums.new_empty(len(ranks) if self.rank == ranks[0] else 0, len(values))
                self._wait(dist.gather(sums, list(by_rank) or None, ranks[0], branch, True))
                sums = by_rank.sum(dim=0)
            self._wait(dist.broadcast(sums, src=0, group=group, async_op=True))
        return sums.tolist()

    def require_all(self, call: str) -> None:
        """Raise on all ranks if only some have come to a call, such as ``save()``."""
        self._joint_call = call
        try:
            self.barrier()
        finally:
            self._joint_call = ""

    def _refuse_lone_call(self) -> None:
        calls = [""] * self.size
        dist.all_gather_object(calls, self._joint_call, group=self._host_group)
        callers = ", ".join(str(rank) for rank, call in enumerate(calls) if call)
        message = (
            f"{max(calls)} was called on rank {callers} only. Every process must call it, at the "
            "same step: halfstep sees to it that only one writes."
        )
        raise self._end_with(UsageError(message))

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            self.barrier()  # which can be interrupted, and finds ranks that are out of step
            with self.reporting_lost_ranks():
                dist.all_gather_object(values, value, group=self._host_group)
        return values

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        self.all_reduce_sum([0])

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """Run the block on rank 0 before the other ranks, to fill a cache that they will read.

        While they wait, rank 0 can give them work with ``with_waiting_ranks``. All leave together,
        and none times out, since each host may have a cache of its own to fill.
        """
        if self.size == 1 or self.block_id:
            yield
            return
        self.block_id = self._from_main(uuid.uuid4().bytes)
        try:
            if not self.is_main:
                self._work_for_main()
            self.has_waiting_ranks = self.is_main
            yield
            if self.is_main:
                self._from_main(None)
            self._long_barrier()
        finally:
            self.has_waiting_ranks = False
            self.block_id = b""

    def with_waiting_ranks(self, work: Callable[[], T]) -> list[T]:
        """Call ``work`` on every rank, and give the results in rank order.

        Only a rank that ``has_waiting_ranks`` may call this. ``work`` travels as a pickle.
        """
        self._from_main(work)
        return self._to_main(work())

    def _work_for_main(self) -> None:
        while True:
            work: Callable[[], object] | None = self._from_main(None)
            if work is None:
                return
            self._to_main(work())

    def _from_main(self, value: T) -> T:
        """Give rank 0's value, however long that takes."""
        values = [value]
        with self.reporting_lost_ranks():
            dist.broadcast_object_list(values, src=0, group=self._long_wait_group)
        return values[0]

    def _to_main(self, value: T) -> list[T]:
        """Give rank 0 every rank's value, however long that takes."""
        values = [value] * self.size
        with self.reporting_lost_ranks():
            gathered = values if self.is_main else None
            dist.gather_object(value, gathered, dst=0, group=self._long_wait_group)
        return values

    def _long_barrier(self) -> None:
        """A barrier without the usual time-out, since filling a cache may take hours."""
        with self.reporting_lost_ranks():
            dist.all_reduce(torch.zeros(1), group=self._long_wait_group)

    def all_reduce_sum_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        self._in_buckets(tensors, dist.all_reduce)

    def start_sum(self, flat: Tensor) -> "dist.Work":
        """Start to sum a tensor over the ranks, in place. Other collectives can overtake it."""
        group = self._long_wait_group if _goes_over_gloo(flat) else None
        with self.reporting_lost_ranks():
            work: dist.Work = dist.all_reduce(flat, group=group, async_op=True)
        return work

    def finish_sum(self, flat: Tensor, work: "dist.Work") -> None:
        """Wait for ``start_sum``."""
        with self.reporting_lost_ranks():
            self._wait(work, _goes_over_gloo(flat))

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Replace each tensor by that of the rank ``source``."""
        self._in_buckets(tensors, partial(dist.broadcast, src=source))

    @torch.no_grad()
    def _in_buckets(self, tensors: Sequence[Tensor], collective: Callable[..., Any]) -> None:
        """Run the collective on a few large buckets, packing each while earlier ones travel."""
        if self.size == 1:
            return
        with self.reporting_lost_ranks():
            in_flight: deque[_BucketInFlight] = deque()
            for bucket in _buckets(tensors):
                flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
                group = self._host_group if _goes_over_gloo(flat) else None  # the default group
                work = collective(flat, group=group, async_op=True)
                in_flight.append(_BucketInFlight(bucket, flat, work))
                if len(in_flight) > MAX_BUCKETS_IN_FLIGHT:
                    self._unpack(in_flight.popleft())
            for remaining in in_flight:
                self._unpack(remaining)

    def _unpack(self, bucket: "_BucketInFlight") -> None:
        """Wait for the collective, and copy its result back into the tensors."""
        tensors, flat, work = bucket
        self._wait(work, _goes_over_gloo(flat))
        parts = flat.split([tensor.numel() for tensor in tensors])
        results = [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]
        torch_compat.foreach_copy_(tensors, results)


def _goes_over_gloo(tensor: Tensor) -> bool:
    return tensor.is_cpu or dist.get_backend() == "gloo"


class _BucketInFlight(NamedTuple):
    """Tensors whose concatenation, ``flat``, is in an asynchronous collective."""

    tensors: list[Tensor]
    flat: Tensor
    work: "dist.Work"


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Group the tensors, in order, into buckets of one dtype and about ``_BUCKET_BYTES``."""
    dtypes = dict.fromkeys(tensor.dtype for tensor in tensors)
    for dtype in dtypes:
        bucket: list[Tensor] = []
        bucket_bytes = 0
        for tensor in tensors:
            if tensor.dtype != dtype:
                continue
            bucket.append(tensor)
            bucket_bytes += tensor.nbytes
            if bucket_bytes >= _BUCKET_BYTES:
                yield bucket
                bucket = []
                bucket_bytes = 0
        if bucket:
            yield bucket
