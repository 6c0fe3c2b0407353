"""The processes of one job, and the few collectives that keep them in step."""

import atexit
import datetime
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.runtime.errors import TrainingError, first_line

T = TypeVar("T")

_BUCKET_BYTES = 32 << 20
_ROLL_CALL_SECONDS = 5.0


def _timeout() -> datetime.timedelta:
    return datetime.timedelta(seconds=float(os.environ.get("HALFSTEP_TIMEOUT_SECONDS", 1800)))


class World:
    """All processes of the job. With one process every collective returns at once.

    Decisions travel over gloo, on the host, also when gradients travel over NCCL: a rank whose
    GPU is out of memory can still vote, and a time-out is an exception rather than an abort.
    """

    def __init__(
        self, rank: int = 0, size: int = 1, control: Any = None, patient: Any = None
    ) -> None:
        self.rank, self.size, self._control, self._patient = rank, size, control, patient

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def add_up(self, values: Sequence[float]) -> list[float]:
        """Element-wise sums over the ranks."""
        if self.size == 1:
            return list(values)
        sums = torch.tensor(values, dtype=torch.float64)
        with self._naming_the_absent():
            dist.all_reduce(sums, group=self._control)
        return sums.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with self._naming_the_absent():
                dist.all_gather_object(values, value, group=self._control)
        return values

    def barrier(self) -> None:
        self.add_up([0])

    @contextmanager
    def first_goes_first(self) -> Iterator[None]:
        """Let rank 0 fill a cache before the others read it. That may take hours."""

        def meet() -> None:
            with self._naming_the_absent():
                dist.all_reduce(torch.zeros(1), group=self._patient)

        if not self.is_first:
            meet()
        yield
        if self.is_first and self.size > 1:
            meet()

    def sum_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        self._in_buckets(tensors, dist.all_reduce)

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by rank 0's."""
        self._in_buckets(tensors, partial(dist.broadcast, src=0))

    @torch.no_grad()
    def _in_buckets(self, tensors: Sequence[Tensor], start: Any) -> None:
        """Send a few large messages, packing each while the one before is on its way."""
        if self.size == 1:
            return

        def finish(bucket: list[Tensor], flat: Tensor, work: Any) -> None:
            work.wait()
            parts = flat.split([tensor.numel() for tensor in bucket])
            torch._foreach_copy_(bucket, [p.view_as(t) for p, t in zip(parts, bucket, strict=True)])

        with self._naming_the_absent():
            in_flight = []
            for bucket in _buckets(tensors):
                flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
                over_gloo = flat.is_cpu or dist.get_backend() == "gloo"
                group = self._control if over_gloo else None
                in_flight.append((bucket, flat, start(flat, group=group, async_op=True)))
                if len(in_flight) > 2:
                    finish(*in_flight.pop(0))
            for message in in_flight:
                finish(*message)

    def close(self) -> None:
        """End gloo's threads, which happens when the last reference to their group goes.

        A thread drops a message's tensors after the caller has been woken, and takes the GIL for
        that. If the interpreter is shutting down by then, the process aborts. PyTorch keeps
        references to the default group, so nothing of ours goes over gloo on that one.
        """
        groups = [group for group in (self._control, self._patient) if group]
        self._control = self._patient = None
        # These must go last. They let go of the GIL while they wait for the threads, and in
        # torch 2.6 a group does not.
        backends = [group._get_backend(torch.device("cpu")) for group in groups]
        while groups:
            with suppress(ValueError):  # The caller has destroyed all groups.
                dist.destroy_process_group(groups.pop())
        backends.clear()

    @contextmanager
    def _naming_the_absent(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            absent = ", ".join(f"rank {rank}" for rank in self._roll_call()) or "another process"
            raise TrainingError(
                f"Lost {absent}: it died, or was silent for {_timeout().total_seconds():g} s "
                f"(HALFSTEP_TIMEOUT_SECONDS). Run the same command to go on from the last "
                f"checkpoint. Rank {self.rank} saw: {first_line(error)}."
            ) from None

    def _roll_call(self) -> list[int]:
        """The ranks that do not sign in at the rendezvous store after a collective has failed."""
        absent = []
        with suppress(RuntimeError):
            store = dist.distributed_c10d._get_default_store()
            store.set(f"halfstep/present/{self.rank}", "")
            deadline = time.monotonic() + _ROLL_CALL_SECONDS
            while time.monotonic() < deadline:
                time.sleep(0.25)
                absent = [r for r in range(self.size) if not store.check([f"halfstep/present/{r}"])]
                if len(absent) <= 1:
                    break
        return absent


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket, size = [], 0
        for tensor in (tensor for tensor in tensors if tensor.dtype == dtype):
            bucket.append(tensor)
            size += tensor.nbytes
            if size >= _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket


_joined: dict[Any, World] = {}


def _agree_on_prefix(store: Any, rank: int, size: int) -> str:
    """A key prefix that no earlier start of the job has used.

    ``torchrun`` keeps its store across restarts, with the dead ranks' addresses in it, and counts
    restarts differently on each host. So each rank posts a new token, and rank 0 answers tokens,
    stale or not, until all ranks have picked up its own.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"halfstep/token/{rank}", token)
        prefix: str = store.get(f"halfstep/answer/{token}").decode()
        store.add(f"{prefix}/arrived", 1)
        return prefix
    deadline = time.monotonic() + _timeout().total_seconds()
    while store.add(f"{token}/arrived", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TrainingError(f"Not all of the {size} processes have started. See their logs.")
        for other in range(1, size):
            store.set(f"halfstep/answer/{store.get(f'halfstep/token/{other}').decode()}", token)
        time.sleep(0.02)
    return token


def join(device: torch.device) -> World:
    """The job that ``torchrun`` started, or the caller's own process group, or a world of one."""
    if not dist.is_available():
        return World()
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return World()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        from torch.distributed.rendezvous import rendezvous

        store, rank, size = next(rendezvous("env://", timeout=_timeout()))
        prefix = _agree_on_prefix(store, rank, size)
        store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, None, _timeout(), size, rank, store)
    if dist.group.WORLD not in _joined:
        control = dist.new_group(backend="gloo", timeout=_timeout())
        patient = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=1))
        _joined[dist.group.WORLD] = World(dist.get_rank(), dist.get_world_size(), control, patient)
        atexit.register(_joined[dist.group.WORLD].close)
    return _joined[dist.group.WORLD]


def current() -> World:
    """The world that this process has joined, for code such as a recipe's ``evaluate``."""
    return _joined.get(dist.group.WORLD, World()) if dist.is_available() else World()


def leave() -> None:
    """End a job that went well. After a failure, waiting for NCCL to shut down could hang."""
    if _joined and dist.is_initialized():
        current().close()
        _joined.clear()
        dist.destroy_process_group()
