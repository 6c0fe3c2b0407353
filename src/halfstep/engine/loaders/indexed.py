"""Loaders whose batches are chosen by a sampler, so that skipping reads no example."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, get_worker_info

from halfstep.data.batching import collated
from halfstep.data.batching.workers import WorkerWatch
from halfstep.engine.loaders import parts
from halfstep.engine.loaders.reader import Read, digest_of
from halfstep.runtime import seeding, torch_compat
from halfstep.runtime.system.signals import die_with_parent, on_main_thread

_SEARCHES_FOR_GENERATORS = 8
"""A transform may make its generator when it is first used, so the first batches look again."""


class _Request(NamedTuple):
    epoch: int
    seed: int
    indices: Any
    """What the sampler gave. From a Lhotse sampler, that is the cuts themselves."""


class _SeededBatches(Dataset[Any]):
    """Makes each batch from its own seed, so it is the same in any worker and after any other."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._generators: dict[str, parts.Generator] = {}
        self._searches = 0
        self._epoch: int | None = None

    def __getitem__(self, request: _Request) -> Any:
        if request.epoch != self._epoch and get_worker_info():  # a persistent one has a copy
            self._epoch = request.epoch
            parts.set_epoch(self._dataset, request.epoch)
        is_searching = self._searches < _SEARCHES_FOR_GENERATORS
        self._searches += 1
        if is_searching:
            self._find_generators()
        batch = self._seeded(request, self._batch)
        if is_searching and self._find_generators():
            batch = self._seeded(request, self._batch)
        return batch

    def examples(self, request: _Request) -> Sequence[Any]:
        """Load a batch's examples again, with the same augmentation."""
        self._find_generators()
        with seeding.preserved():
            examples: Sequence[Any] = self._seeded(request, self._examples)
        return examples

    def _seeded(self, request: _Request, load: Callable[[Any], Any]) -> Any:
        # A sampler may share a generator with the data set, so each is put back.
        states = [(one, parts.get_state(one)) for one in self._generators.values()]
        seeding.reseed(request.seed)
        for path, generator in self._generators.items():
            parts.reseed(generator, seeding.derive(request.seed, path))
        try:
            return load(request.indices)
        finally:
            for generator, state in states:
                parts.set_state(generator, state)

    def _batch(self, indices: Any) -> Any:
        return self._collate(self._examples(indices))

    def _examples(self, indices: Any) -> Any:
        if not self._is_batched:
            return self._dataset[indices]
        if getattr(self._dataset, "__getitems__", None):
            return self._dataset.__getitems__(indices)
        return [self._dataset[index] for index in indices]

    def _find_generators(self) -> bool:
        """Look for the data set's own generators, and return whether any is new."""
        known = self._generators.keys()
        roots = {"dataset": self._dataset, "collate_fn": self._collate}
        self._generators = parts.own_generators(roots)
        return bool(self._generators.keys() - known)


@dataclass
class WorkerStart:
    """A ``worker_init_fn`` that shows users' code its own data set, and not our wrapper."""

    dataset: object
    users_function: Callable[[int], None] | None
    is_from_main_thread: bool = field(default_factory=on_main_thread)

    def __call__(self, worker: int) -> None:
        """Run in the new worker."""
        die_with_parent(is_from_main_thread=self.is_from_main_thread)
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.users_function:
            self.users_function(worker)


class _Requests:
    """The sampler of our loader. It gives whatever is left of the present epoch."""

    remaining: Iterator[_Request] = iter(())

    def __iter__(self) -> Iterator[_Request]:
        return self.remaining


def _unchanged(batch: Any) -> Any:
    return batch


class IndexedReader:
    """Reads a ``DataLoader`` of a map-style data set, by a loader of our own with its settings."""

    reads_what_it_skips = False
    may_shuffle = False

    def __init__(self, loader: DataLoader[Any], seed: int, rank: int, watch: WorkerWatch) -> None:
        self._users_loader = loader
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.generator_roots = {"generator": loader.generator, "sampler": self._sampler}
        self._seed = seed
        self._rank = rank
        self._watch = watch
        self._batches = _SeededBatches(loader)
        self._requests = _Requests()
        self._under_way: deque[_Request] = deque()
        self._worker_seeds = torch.Generator()
        self._iterator: Iterator[Any] = iter(())
        self._loader = DataLoader(
            self._batches,
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            generator=self._worker_seeds,
            worker_init_fn=WorkerStart(loader.dataset, loader.worker_init_fn),
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )

    def open(self, epoch: int, skip: int, state: Any, behind: int = 0) -> int | None:
        """Start an epoch. Only the sampler goes through the batches that are skipped."""
        requests = self._requests_of(epoch)
        skipped = deque(itertools.islice(requests, skip), maxlen=1)
        self._under_way.clear()
        self._requests.remaining = map(self._note, requests)
        self._worker_seeds.manual_seed(seeding.derive(self._seed, "workers", epoch, self._rank))
        with self._watch.adopting():
            self._iterator = iter(self._loader)
        return digest_of(skipped[0].indices) if skipped else None

    def read(self) -> Read | None:
        """Return the next batch, or ``None`` at the end of the epoch."""
        try:
            batch = self._watch.fetch(self._iterator)
        except StopIteration:
            return None
        request = self._under_way.popleft()
        if self._users_loader.batch_sampler is not None:
            load_again = partial(self._batches.examples, request)
            indices = request.indices if isinstance(request.indices, list) else None
            collated.remember(batch, load_again, self._users_loader.collate_fn, indices)
        return Read(batch, digest_of(request.indices))

    def state(self) -> None:
        """Return nothing: the number of batches says where a sampler stands."""

    def length(self) -> int | None:
        """Return the batches in an epoch, if the samplers are PyTorch's own."""
        samplers = [self._sampler]
        if isinstance(self._sampler, BatchSampler):
            samplers.append(self._sampler.sampler)
        is_certain = all(type(one).__module__.startswith("torch") for one in samplers)
        return len(self._users_loader) if is_certain else None

    def close(self, *, after_a_death: bool = False) -> None:
        """End the workers."""
        if after_a_death:
            torch_compat.abandon_loader_workers(self._iterator)
        torch_compat.kill_loader_workers(self._iterator)
        torch_compat.forget_persistent_workers(self._loader)
        self._iterator = iter(())

    def _requests_of(self, epoch: int) -> Iterator[_Request]:
        loader = self._users_loader
        if loader.generator is not None and not (loader.persistent_workers and epoch):
            # A loader draws its workers' seed first. With this, the order is the plain loop's.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        seeding.reseed(seeding.derive(self._seed, "order", epoch, 0))
        for index, indices in enumerate(self._sampler):
            # Some samplers fill the same list again, while workers are ahead of training.
            own_indices = list(indices) if type(indices) is list else indices
            seed = seeding.derive(self._seed, "batch", epoch, index, self._rank)
            yield _Request(epoch, seed, own_indices)
            seeding.reseed(seeding.derive(self._seed, "order", epoch, index + 1))

    def _note(self, request: _Request) -> _Request:
        self._under_way.append(request)
        return request


class SequenceReader:
    """Reads a list of batches, or anything else that gives a batch for an index."""

    reads_what_it_skips = False
    may_shuffle = False

    def __init__(self, batches: Sequence[Any], seed: int) -> None:
        self.generator_roots: dict[str, Any] = {}
        self._batches = batches
        self._seed = seed
        self._epoch = 0
        self._index = 0

    def open(self, epoch: int, skip: int, state: Any, behind: int = 0) -> int | None:
        """Start an epoch. A resume looks at one earlier batch, to know the list again."""
        self._epoch = epoch
        self._index = max(skip - 1, 0)
        last = self.read() if skip else None
        return last.digest if last else None

    def read(self) -> Read | None:
        """Return the next batch, or ``None`` at the end of the epoch."""
        if self._index >= len(self._batches):
            return None
        seeding.reseed(seeding.derive(self._seed, "batch", self._epoch, self._index))
        batch = self._batches[self._index]
        self._index += 1
        return Read(batch, digest_of(batch))

    def state(self) -> None:
        """Return nothing: the index says where it stands."""

    def length(self) -> int:
        """Return the batches in an epoch."""
        return len(self._batches)

    def close(self, *, after_a_death: bool = False) -> None:
        """Do nothing: there are no workers."""
