"""Loading planned steps, in this process or in workers, with the same result either way."""

import hashlib
import itertools
import pickle
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from halfstep.data.batching.plan import Indices, Seconds
from halfstep.runtime import trees
from halfstep.runtime.errors import UsageError
from halfstep.runtime.seeding import derive, preserved, reseed
from halfstep.runtime.system.memory import storage_bytes
from halfstep.runtime.system.signals import die_with_parent, ignore_stop_signals

_INLINE_BYTES = 1 << 20


class Indexable(Protocol):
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

    def __post_init__(self) -> None:
        self.lengths = np.asarray(self.seconds, dtype=np.float64)
        if self.lengths.ndim != 1 or not len(self.lengths):
            raise UsageError("Examples needs a flat list with the seconds of at least one example.")
        if len(bad := np.flatnonzero(~(np.isfinite(self.lengths) & (self.lengths > 0)))):
            raise UsageError(f"Example {bad[0]} lasts {self.lengths[bad[0]]} s; it must be over 0.")
        if (size := getattr(self.dataset, "__len__", None)) and size() != len(self.lengths):
            raise UsageError(f"The data set has {size()} examples but {len(self.lengths)} lengths.")

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.lengths.tobytes() + self.identity.encode()).hexdigest()[:16]

    def load(
        self, micro_batches: Sequence[Indices], seed: int, epoch: int, share: slice = slice(None)
    ) -> tuple[Any, ...]:
        """A ``share`` of one step's micro-batches."""

        def example(index: int) -> Any:
            reseed(derive(seed, "example", epoch, index))
            return self.dataset[index]

        with preserved():
            if not self.coupled:
                own = micro_batches[share]
                return tuple(self.collate([example(i) for i in m.tolist()]) for m in own)
            everyone = [example(i) for m in micro_batches for i in m.tolist()]
            ends = itertools.accumulate(map(len, micro_batches), initial=0)
            places = [list(range(*pair)) for pair in itertools.pairwise(ends)]
            return tuple(self.collate(everyone, own) for own in places[share])


Order = tuple[int, list[Indices], slice]
"""An epoch, the micro-batches of one of its steps, and this process's share of them."""


@dataclass
class _Fetcher(torch.utils.data.Dataset[Any]):
    examples: Examples
    seed: int
    may_inline: bool

    def __getitem__(self, order: Order) -> "_Pinnable | bytes | UsageError":
        try:
            batches = self.examples.load(order[1], self.seed, order[0], order[2])
        except UsageError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        # Shared memory costs the trainer a handshake for each tensor, which is slower than a copy.
        if self.may_inline and storage_bytes(trees.tensors(batches)) < _INLINE_BYTES:
            return pickle.dumps(batches)
        return _Pinnable(batches)


class _Pinnable:
    """PyTorch's own pinning does not look inside dataclasses."""

    def __init__(self, batches: tuple[Any, ...]) -> None:
        self.batches = batches

    def pin_memory(self) -> "_Pinnable":
        return _Pinnable(
            trees.map_tensors(lambda x: x.pin_memory() if x.is_cpu else x, self.batches)
        )


def _unchanged(value: Any) -> Any:
    return value


def _start_worker(_: int) -> None:
    ignore_stop_signals()
    die_with_parent()


def load_steps(
    examples: Examples, orders: Iterable[Order], seed: int, workers: int, pin_memory: bool
) -> Generator[tuple[Any, ...], None, None]:
    """Each order's batches, in order. Close the generator to end the workers."""
    loader = DataLoader(
        _Fetcher(examples, seed, may_inline=workers > 0 and not pin_memory),
        sampler=orders,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        worker_init_fn=_start_worker,
        pin_memory=pin_memory,
        generator=torch.Generator(),  # or starting the loader would advance the global one
    )
    iterator = iter(loader)
    try:
        for batches in iterator:
            if isinstance(batches, UsageError):
                raise batches
            yield pickle.loads(batches) if isinstance(batches, bytes) else batches.batches
    finally:
        if workers:
            processes = list(iterator._workers)  # type: ignore[attr-defined]
            iterator._shutdown_workers()  # type: ignore[attr-defined]
            for process in processes:
                process.kill()  # one that is still loading ignores the loader's SIGTERM
