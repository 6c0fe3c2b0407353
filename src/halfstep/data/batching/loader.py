"""Loading planned steps, in this process or in workers, with the same result either way."""

import hashlib
import itertools
import multiprocessing.util
import pickle
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from halfstep.data.batching.order import Order, WindowedPlan
from halfstep.data.batching.plan import EpochPlan, Indices, Plan, Seconds
from halfstep.data.batching.unusable import Unusable
from halfstep.data.batching.workers import WorkerDied, WorkerWatch
from halfstep.runtime import torch_compat, trees
from halfstep.runtime.errors import UsageError
from halfstep.runtime.seeding import derive, preserved, reseed
from halfstep.runtime.system.memory import storage_bytes
from halfstep.runtime.system.signals import die_with_parent, ignore_stop_signals, on_main_thread

MOST_EPOCHS = 1 << 32

_MAX_PICKLED_BYTES = 1 << 20
_MAX_STAND_INS = 1000
_EXIT_PRIORITY = 20
"""Above the 10 at which multiprocessing closes the queues to the workers."""


class Indexable(Protocol):
    """A data set that gives an example for an index."""

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass
class Examples:
    """Training data that can be batched by duration and resumed exactly.

    Attributes:
        dataset: Gives example ``i`` as ``dataset[i]``. It may augment with the global generators
            of ``random``, NumPy and torch, which are seeded by epoch and example before each call.
        seconds: The length of each example.
        collate: Makes a batch of a list of examples.
        identity: Anything else whose change should stop a resume, such as a hash of the texts.
        coupled: For a loss that compares examples. Each micro-batch is then made by
            ``collate(all examples of the step, the positions of its own)``.
    """

    dataset: Indexable
    seconds: Sequence[float] | Seconds
    collate: Callable[..., Any] = default_collate
    identity: str = ""
    coupled: bool = False
    lengths: Seconds = field(init=False, repr=False)
    order: Order | None = field(default=None, init=False, repr=False)
    needs_sequence: bool = field(default=False, init=False, repr=False)
    """Whether a new run should keep to the order's shards."""

    def __post_init__(self) -> None:
        self.lengths = np.asarray(self.seconds, dtype=np.float64)
        if self.lengths.ndim != 1 or not len(self.lengths):
            raise UsageError("Examples needs a flat list with the seconds of at least one example.")
        invalid = np.flatnonzero(~(np.isfinite(self.lengths) & (self.lengths > 0)))
        if len(invalid):
            first = invalid[0]
            raise UsageError(f"Example {first} lasts {self.lengths[first]} s; it must be over 0.")
        size = getattr(self.dataset, "__len__", None)
        if size and size() != len(self.lengths):
            raise UsageError(f"The data set has {size()} examples but {len(self.lengths)} lengths.")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the lengths and the identity, by which a resume notices changed data."""
        digest = hashlib.sha256(np.ascontiguousarray(self.lengths).data)
        digest.update(self.identity.encode())
        return digest.hexdigest()[:16]

    @property
    def checks_on_read(self) -> bool:
        """Whether the data set says that it may raise ``Unusable`` for an example."""
        return not self.coupled and getattr(self.dataset, "checks_on_read", False) is True

    def plan(self, batch_seconds: float, seed: int, epoch: int) -> Plan:
        """Divide an epoch into steps."""
        if self.order is None:
            return EpochPlan(self.lengths, batch_seconds, seed, epoch)

        def plan_window(examples: Indices, step_count: int, own_seed: int) -> Plan:
            seconds = self.lengths[examples]
            return EpochPlan(seconds, float(seconds.sum()) / step_count, own_seed, epoch)

        return WindowedPlan(self.order, self.lengths, batch_seconds, seed, epoch, plan_window)

    def augmentation_epoch(self, epoch: int, step: int) -> int:
        """Give the epoch to load a step with. A mix repeats examples, and each must differ."""
        is_mixed = self.order is not None and self.order.corpora is not None
        return epoch + step * MOST_EPOCHS if is_mixed else epoch

    def load(
        self, micro_batches: Sequence[Indices], seed: int, epoch: int, share: slice = slice(None)
    ) -> tuple[Any, ...]:
        """Load and collate a ``share`` of one step's micro-batches.

        An unusable example is replaced by one of about its length, which suits a measurement.
        Training calls ``load_usable``.
        """

        def examples_of(indices: Indices) -> list[Any]:
            return [self._example_or_stand_in(index, seed, epoch) for index in indices.tolist()]

        with preserved():
            if not self.coupled:
                return tuple(self.collate(examples_of(indices)) for indices in micro_batches[share])
            whole_step: list[Any] = []
            positions = []  # of each micro-batch's examples in the whole step
            for indices in micro_batches:
                positions.append(list(range(len(whole_step), len(whole_step) + len(indices))))
                whole_step += examples_of(indices)
            return tuple(self.collate(whole_step, own) for own in positions[share])

    def load_usable(
        self, micro_batches: Sequence[Indices], seed: int, epoch: int, share: slice
    ) -> "FetchedStep":
        """Do as ``load``, but leave out unusable examples, and a micro-batch that has no other."""
        if not self.checks_on_read:
            return FetchedStep(self.load(micro_batches, seed, epoch, share))
        batches = []
        left_out = {}
        with preserved():
            for indices in micro_batches[share]:
                examples = []
                for index in indices.tolist():
                    try:
                        examples.append(self._seeded_example(index, seed, epoch))
                    except Unusable as error:
                        left_out[index] = error
                if examples:
                    batches.append(self.collate(examples))
        return FetchedStep(tuple(batches), left_out)

    def load_again(self, indices: Sequence[int], seed: int, epoch: int) -> list[Any]:
        """Load examples as that epoch has augmented them, without collating them."""
        with preserved():
            return [self._seeded_example(index, seed, epoch) for index in indices]

    def _example_or_stand_in(self, index: int, seed: int, epoch: int) -> Any:
        try:
            return self._seeded_example(index, seed, epoch)
        except Unusable:
            distances = np.abs(self.lengths - self.lengths[index])
            for other in np.argsort(distances, kind="stable")[:_MAX_STAND_INS].tolist():
                with suppress(Unusable):
                    return self._seeded_example(other, seed, epoch)
            raise

    def _seeded_example(self, index: int, seed: int, epoch: int) -> Any:
        reseed(derive(seed, "example", epoch, index))
        return self._example(index, seed, epoch)

    def _example(self, index: int, seed: int, epoch: int) -> Any:
        return self.dataset[index]


StepRequest = tuple[int, list[Indices], slice]
"""An epoch, the micro-batches of one of its steps, and this process's share of them."""


@dataclass(frozen=True)
class FetchedStep:
    """One process's micro-batches of a step."""

    micro_batches: tuple[Any, ...]
    left_out: Mapping[int, Unusable] = field(default_factory=dict)
    """By their indices, the examples that were planned and are not in them."""

    def pin_memory(self) -> Self:
        """Copy the CPU tensors to pinned memory, for the ``DataLoader``.

        PyTorch's own pinning does not look inside dataclasses.
        """
        pinned = trees.map_tensors(lambda x: x.pin_memory() if x.is_cpu else x, self.micro_batches)
        return replace(self, micro_batches=pinned)


@dataclass
class _Fetcher(torch.utils.data.Dataset[Any]):
    """Loads a whole step for a ``StepRequest``, in the form that leaves a worker fastest."""

    examples: Examples
    seed: int
    may_pickle: bool
    """Whether small batches may travel as bytes, and not through shared memory."""

    def __getitem__(self, request: StepRequest) -> FetchedStep | bytes | UsageError:
        epoch, micro_batches, share = request
        try:
            step = self.examples.load_usable(micro_batches, self.seed, epoch, share)
        except UsageError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        # Shared memory costs the trainer a handshake for each tensor, which is slower than a copy.
        if (
            self.may_pickle
            and storage_bytes(trees.tensors(step.micro_batches)) < _MAX_PICKLED_BYTES
        ):
            return pickle.dumps(step)
        return step


def _unchanged(value: Any) -> Any:
    return value


def _start_worker(_: int, *, is_from_main_thread: bool) -> None:
    ignore_stop_signals()
    die_with_parent(is_from_main_thread=is_from_main_thread)


def load_steps(
    examples: Examples, requests: Iterable[StepRequest], seed: int, workers: int, pin_memory: bool
) -> Generator[FetchedStep, None, None]:
    """Yield each request's micro-batches, in order. Close the generator to end the workers.

    If a worker is killed, new ones go on from the first request that has not been yielded.
    """
    watch = WorkerWatch()
    while True:
        ahead, requests = itertools.tee(requests)
        try:
            with closing(_load(examples, ahead, seed, workers, pin_memory, watch)) as steps:
                for step in steps:
                    next(requests)
                    yield step
            return
        except WorkerDied as death:
            watch.allow_restart(death)


def _load(
    examples: Examples,
    requests: Iterable[StepRequest],
    seed: int,
    workers: int,
    pin_memory: bool,
    watch: WorkerWatch,
) -> Generator[FetchedStep, None, None]:
    loader = DataLoader(
        _Fetcher(examples, seed, may_pickle=workers > 0 and not pin_memory),
        sampler=requests,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        worker_init_fn=partial(_start_worker, is_from_main_thread=on_main_thread()),
        pin_memory=pin_memory,
        generator=torch.Generator(),  # or starting the loader would advance the global one
    )
    with watch.adopting():
        iterator = iter(loader)
    # A program may end with this generator still open. Python then sends the workers SIGTERM, which
    # they ignore, and waits for them. In a spawned rank it does so before any ``atexit`` function.
    end_workers = multiprocessing.util.Finalize(
        None, torch_compat.kill_loader_workers, args=(iterator,), exitpriority=_EXIT_PRIORITY
    )
    try:
        while True:
            try:
                fetched = watch.fetch(iterator)
            except StopIteration:
                return
            if isinstance(fetched, UsageError):
                raise fetched
            yield pickle.loads(fetched) if isinstance(fetched, bytes) else fetched
    except WorkerDied:
        torch_compat.abandon_loader_workers(iterator)
        raise
    finally:
        end_workers()
