"""One process's place in a user's loader, to which it can come back."""

from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from halfstep.checkpoint import codec
from halfstep.checkpoint.objects import is_stateful
from halfstep.data.batching.workers import WorkerDied, WorkerWatch
from halfstep.engine.events import PendingEvent
from halfstep.engine.loaders import parts
from halfstep.engine.loaders.carried import Carried, CarriedState
from halfstep.engine.loaders.indexed import IndexedReader, SequenceReader
from halfstep.engine.loaders.reader import Read, Reader
from halfstep.engine.loaders.streamed import StreamedReader, has_plain_stream, is_one_shot
from halfstep.runtime import torch_compat


@dataclass(frozen=True)
class Bookmark:
    """All that it takes to go on in a loader. Its fields are saved by name."""

    epoch: int
    taken: int = 0
    """The batches that this process has taken in that epoch."""
    digest: int | None = None
    """That of the last of them."""
    carried: Carried = field(default_factory=dict)
    """What the loader carried into the epoch."""
    state: Any = None
    """The loader's own state after the last batch, if it has one."""
    examples: int | None = None
    batch_size: int | None = None
    earlier_states: tuple[Any, Any] | None = None
    """Its states at the epoch's start and before the last batch, if ``state`` needs a check."""

    def storable(self) -> dict[str, Any]:
        """Return the fields. A loader's state that only pickle could store is left out."""
        try:
            codec.encode(self.state, codec.Uncopied(), "loader")
        except TypeError:
            return vars(self) | {"state": None, "earlier_states": None}
        return dict(vars(self))


class Cursor:
    """Takes a loader's batches one by one. It makes no collective call."""

    def __init__(self, loader: Iterable[Any], seed: int, rank: int) -> None:
        self.loader = loader
        self.is_one_shot = is_one_shot(loader)
        self.warnings: list[PendingEvent] = []
        """What the user has yet to be told."""
        self.bookmark = Bookmark(epoch=0, examples=_examples(loader), batch_size=_batch(loader))
        self._watch = WorkerWatch()
        self._reader = _reader_for(loader, seed, rank, self._watch)
        self._carried = CarriedState(loader, self._reader.generator_roots)
        self._is_open = False
        self._is_exhausted = False
        self._is_where_it_stopped = False  # so its own state need not be loaded
        self._was_opened = False
        self._must_rewind = False
        self._state_at_start: Any = None

    @property
    def can_rewind(self) -> bool:
        """Whether batches that have been taken can be had again."""
        return not (self.is_one_shot and self._was_opened)

    @property
    def is_at_the_end(self) -> bool:
        """Whether the epoch is certain to have no more batches."""
        return self._is_open and self.bookmark.taken == self._reader.length()

    def seek(self, bookmark: Bookmark, *, is_renewed: bool = False) -> None:
        """Go to a bookmark, which may be from another process.

        ``is_renewed`` says that the program makes a new loader for each epoch.
        """
        self.close()
        own = self.bookmark
        self.bookmark = replace(bookmark, examples=own.examples, batch_size=own.batch_size)
        self._must_rewind = bookmark.taken > 0 or self._was_opened
        if not self._must_rewind:
            self._carried.go_on_from(bookmark.carried, only_generators=is_renewed)
            state = None if is_renewed else bookmark.state
            self.bookmark = replace(self.bookmark, carried=self._carried.capture(), state=state)

    def own_part_of(self, carried: Carried) -> Carried:
        """Pick from another process's state what the program has made alike on this one."""
        return self._carried.of_same_origin(carried)

    def take(self) -> Read | None:
        """Return the next batch, or ``None`` if the epoch has no more."""
        while not self._is_exhausted:
            try:
                with self._carried.shielded():
                    return self._take()
            except WorkerDied as death:
                self._reader.close(after_a_death=True)
                self._is_open = False
                self._must_rewind = True
                if self.is_one_shot:
                    raise
                self._watch.allow_restart(death)
        return None

    def next_epoch(self) -> None:
        """Leave an epoch that has no more batches."""
        self.bookmark = replace(
            self.bookmark,
            epoch=self.bookmark.epoch + 1,
            taken=0,
            digest=None,
            carried=self._carried.capture(),
            state=self._reader.state(),
            earlier_states=None,
        )
        self._is_open = False
        self._is_exhausted = False
        self._is_where_it_stopped = True

    def close(self) -> None:
        """End the workers."""
        self._reader.close()
        self._must_rewind |= self._is_open
        self._is_open = False
        self._is_exhausted = False
        self._is_where_it_stopped = False

    def _take(self) -> Read | None:
        is_from_its_state = not self._is_open and self.bookmark.state is not None
        if not self._is_open:
            self._open()
        state_before = self.bookmark.state
        read = self._reader.read()
        if is_from_its_state and read is not None and read.digest == self.bookmark.digest:
            self.warnings.append(_STATE_LAGS)
        if read is None:
            self._is_exhausted = True
            return None
        earlier_states = None
        if self.bookmark.earlier_states:
            earlier_states = (self.bookmark.earlier_states[0], state_before)
        elif not self.bookmark.taken and self._reader.may_shuffle:
            earlier_states = (self._state_at_start, self._state_at_start)
        self.bookmark = replace(
            self.bookmark,
            taken=self.bookmark.taken + 1,
            digest=read.digest,
            state=self._reader.state(),
            earlier_states=earlier_states,
        )
        return read

    def _open(self) -> None:
        bookmark = self.bookmark
        state = None if self._is_where_it_stopped and not self._must_rewind else bookmark.state
        if not self._must_rewind:
            self.bookmark = replace(bookmark, carried=self._carried.capture())
        elif state is None:
            self._carried.restore(bookmark.carried)
        self._must_rewind = True  # if opening fails
        self._was_opened = True

        is_replayed = bookmark.taken > 0 and state is None
        if is_replayed and self._reader.reads_what_it_skips:
            self.warnings.append(_slow_warning(self.loader, bookmark.taken))
        parts.set_epoch(self.loader, bookmark.epoch)
        if state is not None and bookmark.earlier_states:
            is_replayed = True
            digest = self._open_and_check(bookmark, *bookmark.earlier_states)
        else:
            digest = self._reader.open(bookmark.epoch, bookmark.taken, state)
        if not bookmark.taken:
            self._state_at_start = self._reader.state()
        self._is_open = True
        self._must_rewind = False
        if is_replayed and bookmark.digest not in (None, digest):
            self.warnings.append(_inexact_warning(bookmark.taken))
        elif state is not None and bookmark.taken and _has_unseeded_workers(self.loader):
            self.warnings.append(_UNSEEDED_WORKERS)

    def _open_and_check(self, bookmark: Bookmark, at_start: Any, before_last: Any) -> int | None:
        """Go on from the loader's state if that gives the last batch again, or else read it all.

        A stream that shuffles as it starts, and only counts its examples, has another order now.
        """
        # A worker's first batch would show nothing, as the state before it is the epoch's start.
        if bookmark.taken > max(_workers(self.loader), 1):
            digest = self._reader.open(bookmark.epoch, bookmark.taken, before_last, behind=1)
            if digest == bookmark.digest:
                return digest
            self._reader.close()
            self.warnings.append(_incomplete_state_warning(bookmark.taken))
        self._carried.restore(bookmark.carried)
        parts.set_epoch(self.loader, bookmark.epoch)
        return self._reader.open(bookmark.epoch, bookmark.taken, at_start, behind=bookmark.taken)


def _reader_for(loader: Any, seed: int, rank: int, watch: WorkerWatch) -> Reader:
    if isinstance(loader, Sequence):
        return SequenceReader(loader, seed)
    if torch_compat.iterates_as_a_data_loader(loader):
        dataset = loader.dataset
        needs_its_state = is_stateful(loader) and is_stateful(dataset)
        if not isinstance(dataset, IterableDataset) and not needs_its_state:
            return IndexedReader(loader, seed, rank, watch)
    return StreamedReader(loader, seed, watch)


def _examples(loader: object) -> int | None:
    data = loader.dataset if isinstance(loader, DataLoader) else loader
    is_indexed = hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)
    try:
        return len(data) if is_indexed and isinstance(data, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def _batch(loader: object) -> int | None:
    if not isinstance(loader, DataLoader):
        return None
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def _has_unseeded_workers(loader: object) -> bool:
    """Return whether a loader that goes on from its own state has workers that we do not seed."""
    if has_plain_stream(loader):
        return False
    return _workers(loader) > 0


def _workers(loader: object) -> int:
    counts = [getattr(part, "num_workers", None) for part in parts.parts_of(loader).values()]
    return max((count for count in counts if isinstance(count, int)), default=0)


def _slow_warning(loader: object, count: int) -> PendingEvent:
    message = (
        f"This {type(loader).__name__} cannot skip, so the epoch's first {count:,} batches are "
        "read again to find its place. A map-style data set, or a StatefulDataLoader whose data "
        "set has a state_dict, resumes at once."
    )
    return PendingEvent("slow_resume", message, {"batches": count})


def _incomplete_state_warning(count: int) -> PendingEvent:
    message = (
        "From its own state the loader gives other batches than it did, so the epoch's first "
        f"{count:,} are read again to find its place. To resume at once, let its state_dict hold "
        "the seed or the generator by which it shuffles."
    )
    return PendingEvent("slow_resume", message, {"batches": count})


def _inexact_warning(count: int) -> PendingEvent:
    message = (
        f"The resume is not exact: the loader's batch {count:,} is not the one that it gave "
        "before, so this epoch may repeat or miss examples. Its data has changed, or its order "
        "depends on something other than the epoch and generators that halfstep can find."
    )
    return PendingEvent("inexact_resume", message, {"batches": count})


_STATE_LAGS = PendingEvent(
    "inexact_resume",
    "The resume is not exact: from its own state, the loader gives its last batch again. Its "
    "state_dict should count a batch before it is yielded.",
)
_UNSEEDED_WORKERS = PendingEvent(
    "inexact_resume",
    "The resume may not be exact: the loader goes on from its own state, which lacks the global "
    "generators of its workers. The order is kept, but random augmentation will differ.",
)
