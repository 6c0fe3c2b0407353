"""The processes (ranks) of one job, and the few collectives that keep them in step."""

import atexit
import datetime
import math
import os
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.runtime import joining, lost_ranks, torch_compat
from halfstep.runtime.errors import RankLost, TrainingError, UsageError, first_line
from halfstep.runtime.system import signals
from halfstep.runtime.system.console import warn

T = TypeVar("T")
ErrorT = TypeVar("ErrorT", bound=Exception)

_BUCKET_BYTES = 32 * 2**20
MAX_BUCKETS_IN_FLIGHT = 2

_MOST_RANKS_IN_A_RING = 4
"""gloo's all-reduce takes 2(n - 1) hops in a row. More ranks gather up a tree, and broadcast."""
_FEW_NUMBERS = 7
"""Up to this many are padded to one size, so that ranks which are out of step can notice."""

_DEFAULT_TIMEOUT_SECONDS = 1800
_LONG_TIMEOUT = datetime.timedelta(days=1)
_WAIT_SLICE = datetime.timedelta(seconds=1)
_NCCL_POLL_SECONDS = 5e-5
_JOINT_SECONDS = 5


def timeout() -> datetime.timedelta:
    """Return how long a rank may be silent before the others give it up."""
    seconds = float(os.environ.get("HALFSTEP_TIMEOUT_SECONDS", _DEFAULT_TIMEOUT_SECONDS))
    return datetime.timedelta(seconds=seconds)


class Server(Protocol):
    """Something that other ranks may need of this one, as a sharded model's weights."""

    def serve(self) -> None:
        """Answer their requests, until all ranks have come here."""


class World:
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
        self.rank = rank
        self.size = size
        self.server: Server | None = None
        """It serves before each collective, so that no rank waits for one that is waiting too."""
        self.block_id = b""
        """Inside ``main_process_first``, a random name that all ranks share."""
        self.has_waiting_ranks = False
        """Whether this is rank 0 inside ``main_process_first``."""
        self.failure: Exception | None = None
        """What has put the ranks out of step, for good."""
        self.patience_after_sigterm = math.inf
        """For how many seconds after SIGTERM a collective is still waited for."""
        self._has_left_a_note = False
        self._joint_call = ""
        self._host_group = host_group
        self._long_wait_group = long_wait_group
        self._branches = branches

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the main process, which writes the run's files."""
        return self.rank == 0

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

    def _groups(self) -> list["dist.ProcessGroup"]:
        branches = [branch.group for branch in self._branches]
        groups = dict.fromkeys([self._host_group, self._long_wait_group, *branches])
        return [group for group in groups if group]

    def close(self) -> None:
        """End gloo's threads, which happens when the last reference to their group goes.

        A thread drops a message's tensors after the caller has been woken, and takes the GIL for
        that. If the interpreter is shutting down by then, the process aborts. PyTorch keeps
        references to the default group, so nothing of ours goes over gloo on that one.
        """
        # The order in which references go matters here, so no variable holds a single group.
        groups = self._groups()
        self._branches = ()
        self._host_group = None
        self._long_wait_group = None
        # The backends must go last. They let go of the GIL while they wait for the threads, and in
        # torch 2.6 a group does not.
        backends = [torch_compat.cpu_backend(group) for group in groups]
        while groups:
            with suppress(ValueError):  # The caller has destroyed all groups.
                dist.destroy_process_group(groups.pop())
        backends.clear()

    def explain_exit(self, error: BaseException | None) -> None:
        """Leave word of the error that may end this rank, if any, for the others' messages."""
        if self.size > 1 and self.failure is None and not self._has_left_a_note:
            self._has_left_a_note = True
            note = "has come to the end of its program before the others"
            if error is not None:
                note = f"failed with {type(error).__name__}: {first_line(error)}"
            lost_ranks.leave_note(self.rank, note)

    @contextmanager
    def reporting_lost_ranks(self) -> Iterator[None]:
        """Turn the failure of a collective into an error that names its cause.

        The ranks are out of step from then on, so every later collective fails at once.
        """
        if self.failure:
            raise self.failure
        if self._has_left_a_note:  # the program has caught the error
            self._has_left_a_note = False
            lost_ranks.leave_note(self.rank, "")
        if self.server:
            self.server.serve()
        try:
            yield
        except Exception as error:
            if self.failure:
                raise
            if lost_ranks.is_broken_connection(error):
                raise self.give_up(error) from None
            self.explain_exit(error)
            cause = f"A collective failed on rank {self.rank}: {first_line(error)}."
            failure = self._end_with(TrainingError(cause))
            if isinstance(error, torch.OutOfMemoryError) or not isinstance(error, RuntimeError):
                raise
            raise failure from error

    def give_up(self, seen: BaseException) -> RankLost:
        """End the job after a broken connection, and return the error that names the lost ranks."""
        self.hang_up()
        roll_call = lost_ranks.RollCall.take(self.rank, self.size)
        lost = ", ".join(f"rank {rank}" for rank in roll_call.absent) or "another process"
        silent = f"silent for {timeout().total_seconds():g} s (HALFSTEP_TIMEOUT_SECONDS)"
        saw = f"Rank {self.rank} saw: {lost_ranks.brief(seen)}."
        if roll_call.notes:
            rank, note = min(roll_call.notes.items())
            message = f"Rank {rank} {note}."
        elif self._joint_call:
            message = f"Rank {self.rank} waited for {lost}, which has ended or was {silent}. {saw}"
        else:
            message = f"Lost {lost}: it died, or was {silent}. {saw}"
        if self._joint_call:
            message = f"Not all processes came to {self._joint_call}, as they must. {message}"
        lost_error = RankLost(message, roll_call.absent)
        self.failure = lost_error
        return lost_error

    def hang_up(self) -> None:
        """Make every collective fail that another rank is waiting in, or will come to."""
        groups: list[dist.ProcessGroup | None] = [*self._groups()]
        if dist.is_initialized() and dist.get_backend() == "gloo":
            groups.append(dist.group.WORLD)  # for the program's own collectives
        for group in filter(None, groups):
            lost_ranks.hang_up(group)

    def _end_with(self, failure: ErrorT) -> ErrorT:
        self.hang_up()
        self.failure = failure
        return failure

    def _wait(self, work: "dist.Work | None", is_over_gloo: bool = True) -> None:
        """Wait for a collective a little at a time, so that signals are handled."""
        assert work is not None
        start = time.monotonic()
        has_warned = False
        patience = self.patience_after_sigterm
        if is_over_gloo and not joining.spans_hosts(self.size):
            patience = math.inf  # on one host, a rank's death closes its connections
        while not work.is_completed():
            if is_over_gloo:
                with suppress(RuntimeError):  # a true failure is raised below
                    work.wait(_WAIT_SLICE)
            else:  # NCCL's ``wait`` would tie the GPU's stream to a rank that may be dead
                time.sleep(_NCCL_POLL_SECONDS)
            waited = time.monotonic() - start
            after_sigterm = min(waited, signals.seconds_since_sigterm())
            if work.is_completed():
                break
            if waited > timeout().total_seconds() or after_sigterm > patience:
                raise self.give_up(TimeoutError(f"no answer in {waited:.0f} s"))
            if self._joint_call and self.is_main and waited > _JOINT_SECONDS and not has_warned:
                has_warned = True
                warn(f"Rank 0 is waiting in {self._joint_call}, which every process must call.")
        work.wait()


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


# By default process group, since a caller may destroy that one and make another.
_worlds: dict[object, World] = {}


def join(device: torch.device) -> World:
    """Join the job that ``torchrun`` started, or the caller's process group, or a world of one."""
    if not dist.is_available():
        return World()
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return World()
        joining.init_default_group(device, timeout())
    elif dist.group.WORLD not in _worlds:
        store = torch_compat.rendezvous_store()
        joining.choose_gloo_interface(store, dist.get_rank(), dist.get_world_size())
    if dist.group.WORLD not in _worlds:
        joining.warm_up_nccl(device)
        joining.warn_of_too_few_cores(device)
        host_group = dist.new_group(backend="gloo", timeout=timeout())
        world = World(
            rank=dist.get_rank(),
            size=dist.get_world_size(),
            host_group=host_group,
            long_wait_group=dist.new_group(backend="gloo", timeout=_LONG_TIMEOUT),
            branches=joining.make_branches(host_group, timeout()),
        )
        _worlds[dist.group.WORLD] = world
        atexit.register(_at_exit, world)
    return _worlds[dist.group.WORLD]


def _at_exit(world: World) -> None:
    """Tell ranks that still wait for this one why it has gone, if the store outlives the ranks."""
    store_is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if store_is_torchruns and dist.is_initialized():
        world.explain_exit(getattr(sys, "last_value", None))
    world.close()


def current() -> World:
    """Return the world that this process has joined, for code such as a recipe's ``evaluate``."""
    if not dist.is_available():
        return World()
    return _worlds.get(dist.group.WORLD, World())


def leave() -> None:
    """End a job that went well. After a failure, waiting for NCCL to shut down could hang."""
    if _worlds and dist.is_initialized():
        current().close()
        _worlds.clear()
        dist.destroy_process_group()
