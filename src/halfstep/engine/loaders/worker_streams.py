"""Wrappers of a user's stream in a loader's workers, which make its random numbers repeatable."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from halfstep.checkpoint.objects import is_stateful
from halfstep.engine.loaders import parts
from halfstep.runtime import seeding


class Draws:
    """Notices that a stream draws random numbers, in this process or in a worker."""

    def __init__(self) -> None:
        self._are_seen = torch.zeros((), dtype=torch.bool)

    @property
    def are_seen(self) -> bool:
        """Whether any block of ``noticing`` has drawn a number."""
        return bool(self._are_seen)

    def share_with_workers(self) -> None:
        """Let workers that start from now on tell this process."""
        self._are_seen.share_memory_()

    @contextmanager
    def noticing(self, roots: dict[str, Any]) -> Iterator[None]:
        """Watch the global generators, and those that the roots hold, during the block."""
        generators = parts.own_generators(roots).values()
        before = parts.fingerprint(generators)
        yield
        if parts.fingerprint(generators) != before:
            self._are_seen.fill_(True)


class SeededStream(IterableDataset[Any]):
    """Seeds a persistent worker for each epoch, so that no epoch depends on the one before."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        # Drawn once in each worker. Generators that the program has seeded alike in all workers,
        # to divide one shuffled list among them, thereby stay alike.
        self._global_origins: list[str] = []
        self._own_origins: list[tuple[parts.Generator, str]] = []

    def __iter__(self) -> Iterator[Any]:
        if not self._global_origins:
            own = parts.own_generators({"dataset": self.dataset})
            self._own_origins = [(one, parts.draw(one)) for one in own.values()]
        for generator, origin in self._own_origins:
            parts.reseed(generator, seeding.derive(origin, int(self.epoch)))
        return self.start()

    def start(self) -> Iterator[Any]:
        """Begin the data set's epoch in this worker."""
        if not self._global_origins:
            torch_origin = parts.draw(torch.default_generator)
            self._global_origins = [str(random.random()), str(np.random.random()), torch_origin]
        parts.set_epoch(self.dataset, int(self.epoch))
        self.seed_globals(0)
        examples: Iterator[Any] = iter(self.dataset)
        return examples

    def seed_globals(self, count: int) -> None:
        """Seed the global generators for what comes after ``count`` examples of the epoch."""
        epoch = int(self.epoch)
        seeds = [seeding.derive(origin, epoch, count) for origin in self._global_origins]
        random.seed(seeds[0])
        np.random.seed(seeds[1] % 2**32)
        torch.default_generator.manual_seed(seeds[2])


class ResumableStream(SeededStream):
    """Seeds each example, since torchdata does not restore the generators of its workers."""

    def __init__(self, dataset: Any, draws: Draws) -> None:
        super().__init__(dataset)
        self.draws = draws
        draws.share_with_workers()

    def __iter__(self) -> Iterator[Any]:
        return _SeededIterator(self, self.start())

    def state_dict(self) -> dict[str, Any]:
        """Return the data set's state, for torchdata."""
        return _state_of(self.dataset)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Give the data set a result of ``state_dict``."""
        _load_state(self.dataset, state)


class _SeededIterator:
    def __init__(self, stream: ResumableStream, examples: Iterator[Any]) -> None:
        self._stream = stream
        self._examples = examples
        self._count = 0

    def __iter__(self) -> "_SeededIterator":
        return self

    def __next__(self) -> Any:
        self._count += 1
        self._stream.seed_globals(self._count)
        if self._count > 1:
            return next(self._examples)
        with self._stream.draws.noticing({"dataset": self._stream.dataset}):
            return next(self._examples)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, **_state_of(self._examples)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        _load_state(self._examples, state)


def _state_of(owner: object) -> dict[str, Any]:
    return {"state": owner.state_dict() if is_stateful(owner) else None}


def _load_state(owner: object, state: dict[str, Any]) -> None:
    if is_stateful(owner):
        owner.load_state_dict(state["state"])
