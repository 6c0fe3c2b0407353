"""The processes (ranks) of one job, and the few collectives that keep them in step."""

import atexit
import datetime
import os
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

from halfstep.runtime import torch_compat
from halfstep.runtime.errors import TrainingError, first_line

T = TypeVar("T")

_BUCKET_BYTES = 32 * 2**20
_MAX_BUCKETS_IN_FLIGHT = 2

_DEFAULT_TIMEOUT_SECONDS = 1800
_LONG_TIMEOUT = datetime.timedelta(days=1)
_ROLL_CALL_SECONDS = 5.0
_ROLL_CALL_POLL_SECONDS = 0.25
_RENDEZVOUS_POLL_SECONDS = 0.02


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
    ) -> None:
        """Both groups use gloo. They differ in their time-outs."""
        self.rank = rank
        self.size = size
        self.server: Server | None = None
        """It serves before each collective, so that no rank waits for one that is waiting too."""
        self.block_id = b""
        """Inside ``main_process_first``, a random name that all ranks share."""
        self.has_waiting_ranks = False
        """Whether this is rank 0 inside ``main_process_first``."""
        self._host_group = host_group
        self._long_wait_group = long_wait_group

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the main process, which writes the run's files."""
        return self.rank == 0

    def all_reduce_sum(self, values: Sequence[float]) -> list[float]:
        """Sum a few numbers element by element over the ranks, in float64, on the host."""
        if self.size == 1:
            return list(values)
        sums = torch.tensor(values, dtype=torch.float64)
        with self.reporting_lost_ranks():
            dist.all_reduce(sums, group=self._host_group)
        return sums.tolist()

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order, on every rank."""
        values = [value] * self.size
        if self.size > 1:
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
                over_gloo = flat.is_cpu or dist.get_backend() == "gloo"
                group = self._host_group if over_gloo else None  # None is the default group
                work = collective(flat, group=group, async_op=True)
                in_flight.append(_BucketInFlight(bucket, flat, work))
                if len(in_flight) > _MAX_BUCKETS_IN_FLIGHT:
                    in_flight.popleft().wait_and_unpack()
            for remaining in in_flight:
                remaining.wait_and_unpack()

    def close(self) -> None:
        """End gloo's threads, which happens when the last reference to their group goes.

        A thread drops a message's tensors after the caller has been woken, and takes the GIL for
        that. If the interpreter is shutting down by then, the process aborts. PyTorch keeps
        references to the default group, so nothing of ours goes over gloo on that one.
        """
        # The order in which references go matters here, so no variable holds a single group.
        groups = [group for group in (self._host_group, self._long_wait_group) if group]
        self._host_group = None
        self._long_wait_group = None
        # The backends must go last. They let go of the GIL while they wait for the threads, and in
        # torch 2.6 a group does not.
        backends = [torch_compat.cpu_backend(group) for group in groups]
        while groups:
            with suppress(ValueError):  # The caller has destroyed all groups.
                dist.destroy_process_group(groups.pop())
        backends.clear()

    @contextmanager
    def reporting_lost_ranks(self) -> Iterator[None]:
        """Turn the failure of a collective into a ``TrainingError`` that names the lost ranks."""
        if self.server:
            self.server.serve()
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            lost = ", ".join(f"rank {rank}" for rank in self._absent_ranks()) or "another process"
            raise TrainingError(
                f"Lost {lost}: it died, or was silent for {timeout().total_seconds():g} s "
                f"(HALFSTEP_TIMEOUT_SECONDS). Run the same command to resume from the last "
                f"checkpoint. Rank {self.rank} saw: {first_line(error)}."
            ) from None

    def _absent_ranks(self) -> list[int]:
        """Sign in at the rendezvous store, and return the ranks that do not do the same."""
        absent: list[int] = []
        with suppress(RuntimeError):  # the store may have gone with the lost rank
            store = torch_compat.rendezvous_store()
            if store is None:
                return absent
            keys = [f"halfstep/present/{rank}" for rank in range(self.size)]
            store.set(keys[self.rank], "")
            deadline = time.monotonic() + _ROLL_CALL_SECONDS
            while time.monotonic() < deadline:
                time.sleep(_ROLL_CALL_POLL_SECONDS)
                absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
                if len(absent) <= 1:
                    break
        return absent


class _BucketInFlight(NamedTuple):
    """Tensors whose concatenation, ``flat``, is in an asynchronous collective."""

    tensors: list[Tensor]
    flat: Tensor
    work: "dist.Work"

    def wait_and_unpack(self) -> None:
        """Wait for the collective, and copy its result back into the tensors."""
        self.work.wait()
        parts = self.flat.split([tensor.numel() for tensor in self.tensors])
        results = [part.view_as(tensor) for part, tensor in zip(parts, self.tensors, strict=True)]
        torch_compat.foreach_copy_(self.tensors, results)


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
        _init_default_group(device)
    if dist.group.WORLD not in _worlds:
        world = World(
            rank=dist.get_rank(),
            size=dist.get_world_size(),
            host_group=dist.new_group(backend="gloo", timeout=timeout()),
            long_wait_group=dist.new_group(backend="gloo", timeout=_LONG_TIMEOUT),
        )
        _worlds[dist.group.WORLD] = world
        atexit.register(world.close)
    return _worlds[dist.group.WORLD]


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


def _init_default_group(device: torch.device) -> None:
    """Make the default process group from the environment variables that ``torchrun`` sets."""
    from torch.distributed.rendezvous import rendezvous

    if device.type == "cuda":
        torch.cuda.set_device(device)
    store, rank, size = next(rendezvous("env://", timeout=timeout()))
    prefix = _agree_on_prefix(store, rank, size)
    dist.init_process_group(
        backend="nccl" if device.type == "cuda" else "gloo",
        timeout=timeout(),
        world_size=size,
        rank=rank,
        store=dist.PrefixStore(prefix, store),  # type: ignore[attr-defined]
    )


def _agree_on_prefix(store: torch_compat.KeyValueStore, rank: int, size: int) -> str:
    """Return a prefix for the store's keys that no earlier start of the job has used.

    ``torchrun`` keeps its store across restarts, with the dead ranks' addresses in it, and counts
    restarts differently on each host. So each rank posts a new token, and rank 0 answers tokens,
    stale or not, until all ranks have picked up its own token, which is the prefix.
    """
    token = uuid.uuid4().hex
    if rank != 0:
        store.set(f"halfstep/token/{rank}", token)
        prefix: str = store.get(f"halfstep/answer/{token}").decode()
        store.add(f"{prefix}/arrived", 1)
        return prefix

    deadline = time.monotonic() + timeout().total_seconds()
    while store.add(f"{token}/arrived", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TrainingError(f"Not all of the {size} processes have started. See their logs.")
        for other_rank in range(1, size):
            other_token = store.get(f"halfstep/token/{other_rank}").decode()
            store.set(f"halfstep/answer/{other_token}", token)
        time.sleep(_RENDEZVOUS_POLL_SECONDS)
    return token
