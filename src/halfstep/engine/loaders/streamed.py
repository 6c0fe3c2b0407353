"""Loaders that can only be iterated: each goes on from its own state, or is read again."""

import copy
import inspect
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import IterableDataset, IterDataPipe

from halfstep.checkpoint.objects import is_stateful
from halfstep.data.batching.workers import WorkerWatch
from halfstep.engine.loaders import parts
from halfstep.engine.loaders.indexed import WorkerStart
from halfstep.engine.loaders.reader import Read, digest_of
from halfstep.engine.loaders.worker_streams import Draws, ResumableStream, SeededStream
from halfstep.runtime import seeding, torch_compat

_ONE_SHOT_MODULES = ("builtins", "itertools", "torch.utils.data.dataloader")
"""Their iterators never start again."""


class StreamedReader:
    """Reads any iterable. The global generators are seeded before each batch."""

    def __init__(self, loader: Iterable[Any], seed: int, watch: WorkerWatch) -> None:
        self.generator_roots = {"loader": loader}
        self._uses_state = _can_go_on_from_its_state(loader)
        self.reads_what_it_skips = not parts.is_from(loader, "lhotse")  # its cuts are only names
        self._seed = seed
        self._watch = watch
        self._loader: Any = loader
        self._stream: SeededStream | None = None
        self._iterator: Iterator[Any] = iter(())
        self._epoch = 0
        self._index = 0
        self._skip = 0
        self._has_new_iterator = False
        self._draws = Draws()
        if has_plain_stream(loader):
            self._seed_workers()

    @property
    def may_shuffle(self) -> bool:
        """Whether the loader has drawn random numbers for the first batch of an epoch."""
        return self._draws.are_seen

    def open(self, epoch: int, skip: int, state: Any, behind: int = 0) -> int | None:
        """Start an epoch, from the loader's own state if there is one."""
        loader = self._loader
        self._epoch = epoch
        self._index = 0
        self._skip = skip
        if self._stream and skip == behind and not loader.persistent_workers:
            state = None  # that of workers which ended with the last epoch
        if state is not None and self._uses_state:
            loader.load_state_dict(copy.deepcopy(state))
            self._index = skip - behind
        elif parts.is_from(loader, "torchdata") and getattr(loader, "next_iter_state", None):
            loader.load_state_dict({})  # or what ``keep=`` has loaded would be skipped twice
        if self._stream:
            self._stream.epoch.fill_(epoch)
            starts_workers = 0 if loader.persistent_workers else epoch
            loader.generator.manual_seed(seeding.derive(self._seed, "workers", starts_workers))
        seeding.reseed(seeding.derive(self._seed, "order", epoch))
        with self._watch.adopting():
            self._iterator = iter(loader)
        self._has_new_iterator = True

        digest = None
        while self._index < skip:
            skipped = self.read()
            if skipped is None:
                return None
            digest = skipped.digest
        return digest

    def read(self) -> Read | None:
        """Return the next batch, or ``None`` at the end of the epoch."""
        seeding.reseed(seeding.derive(self._seed, "batch", self._epoch, self._index))
        is_new = self._index >= self._skip
        try:
            if self._has_new_iterator:  # a wrapper starts its loader's workers only now
                self._has_new_iterator = False
                roots = self.generator_roots
                noticing = self._draws.noticing(roots) if self._uses_state else nullcontext()
                with self._watch.adopting(), noticing:
                    batch = self._watch.fetch(self._iterator, is_new=is_new)
            else:
                batch = self._watch.fetch(self._iterator, is_new=is_new)
        except StopIteration:
            return None
        self._index += 1
        return Read(batch, digest_of(batch))

    def state(self) -> Any:
        """Copy the loader's own record of where it stands, if it can go on from that."""
        if not self._uses_state:
            return None
        try:
            return copy.deepcopy(self._loader.state_dict())
        except (AttributeError, NotImplementedError, TypeError):
            # A wrapper, such as Accelerate's, has the method even if its loader has no state.
            self._uses_state = False
            return None

    def length(self) -> None:
        """Return nothing: a stream's ``len`` is often an estimate."""

    def close(self, *, after_a_death: bool = False) -> None:
        """End the workers."""
        if after_a_death:
            torch_compat.abandon_loader_workers(self._iterator)
        torch_compat.kill_loader_workers(self._iterator)
        for part in parts.parts_of(self._loader).values():
            torch_compat.forget_persistent_workers(part)
        self._iterator = iter(())

    def _seed_workers(self) -> None:
        loader = self._loader
        if loader.num_workers and self._uses_state:
            self._wrap(ResumableStream(loader.dataset, self._draws))
        elif loader.persistent_workers:
            self._wrap(SeededStream(loader.dataset))

    def _wrap(self, stream: SeededStream) -> None:
        """Go on with a copy of the loader, whose workers read the stream."""
        self._stream = stream
        self._loader = copy.copy(self._loader)
        start = WorkerStart(stream.dataset, self._loader.worker_init_fn)
        # A loader refuses to have its data set assigned.
        vars(self._loader).update(dataset=stream, worker_init_fn=start, generator=torch.Generator())
        torch_compat.forget_persistent_workers(self._loader)


def is_one_shot(loader: object) -> bool:
    """Return whether it is an iterator that is known never to start again."""
    return isinstance(loader, Iterator) and type(loader).__module__ in _ONE_SHOT_MODULES


def has_plain_stream(loader: Any) -> bool:
    """Return whether it is an ordinary loader of an ``IterableDataset``."""
    if not torch_compat.iterates_as_a_data_loader(loader):
        return False
    dataset = loader.dataset
    return isinstance(dataset, IterableDataset) and not isinstance(dataset, IterDataPipe)


def _can_go_on_from_its_state(loader: Any) -> bool:
    # Lhotse's state only counts batches, and that of Hugging Face's data sets loses the examples
    # in a shuffle buffer.
    if not is_stateful(loader) or any(parts.is_from(loader, one) for one in ("lhotse", "datasets")):
        return False
    dataset: Any = getattr(loader, "dataset", None)
    if not has_plain_stream(loader) or is_stateful(dataset):
        return True
    if inspect.isgeneratorfunction(type(dataset).__iter__):
        return False
    try:
        with seeding.preserved():
            return is_stateful(iter(copy.copy(dataset)))
    except Exception:  # it may work in a worker only, and it can always be read again
        return False
