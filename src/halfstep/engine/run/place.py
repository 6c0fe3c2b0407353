"""Where ``over`` stands in the user's loader, on all processes and in checkpoints.

The loader may be ahead of training, by batches that wait for their step. A checkpoint holds the
place of the last step, so that those are given again. Collective calls are marked as in
``step/transaction.py``.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from halfstep.engine.events import PendingEvent
from halfstep.engine.loaders.cursor import Bookmark, Cursor
from halfstep.engine.run.changes import Change
from halfstep.engine.run.context import Run
from halfstep.engine.run.state import Position
from halfstep.runtime import seeding
from halfstep.runtime.errors import changed_settings_error

_CANNOT_REWIND = PendingEvent(
    "inexact_resume",
    "A one-shot iterator cannot go back, so the batches that it has given are not repeated. "
    "Pass something that can be iterated again, such as a DataLoader.",
)
_FROM_ANOTHER_PROCESS = PendingEvent(
    "inexact_resume",
    "The resume is not exact: each process's loader has a generator of its own, and the saved "
    "state is another process's.",
)


class Place:
    """Keeps a cursor, the run's position and the checkpoints' record in line with each other."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._process_seed = torch.initial_seed()
        self._seed_key: int | None = None
        self._cursor: Cursor | None = None
        self.adopt({})

    def adopt(self, record: dict[str, Any]) -> None:
        """Take over a result of ``record``, whose checkpoint has just been loaded."""
        self._loaded = record
        self._is_renewed = record.get("is_renewed", False)
        self._marked: Bookmark | None = None
        if record:
            self._run.state.position = Position(*record["position"])
        self.marked_position = self._run.state.position

    def record(self) -> dict[str, Any]:
        """Return what a checkpoint must hold. All processes must call it."""
        if self._marked is None:
            return self._loaded
        if self._run.world.failure:  # a survivor is saving
            return self.own_record()
        bookmarks = self._run.world.all_gather(self._marked.storable())  # COLLECTIVE
        return self._record_of(dict(enumerate(bookmarks)))

    def own_record(self) -> dict[str, Any]:
        """Return a record with this process's bookmark alone, for which no other need be asked."""
        if self._marked is None:
            return self._loaded
        return self._record_of({self._run.world.rank: self._marked.storable()})

    @property
    def seed(self) -> int:
        """The seed of the loader and the loop, once ``compare_seeds`` has been called.

        As in a plain loop, the processes draw alike if the program has seeded them alike.
        """
        return seeding.derive(self._run.state.seed, "over", self._seed_key or 0)

    def compare_seeds(self) -> None:
        """Find out whether the program has seeded the processes alike. All must call it."""
        world = self._run.world
        if self._seed_key is None:
            are_alike = len(set(world.all_gather(self._process_seed))) == 1  # COLLECTIVE
            self._seed_key = 0 if are_alike else world.rank

    def mark(self) -> None:
        """Take note that every batch so far has been used, so that a resume goes on after them."""
        if self._cursor is not None and self._marked is not None:
            self._marked = self._cursor.bookmark
            self.marked_position = self._run.state.position

    def cursor_for(self, loader: Iterable[Any], *, is_first_call: bool) -> Cursor:
        """Return a cursor at the marked place. All processes must call it."""
        run = self._run
        previous = self._cursor
        if previous is not None and previous.loader is loader:
            cursor = previous
        else:
            self.close()
            cursor = Cursor(loader, self.seed, run.world.rank)
        run.state.position = self.marked_position

        is_loaded = self._marked is None
        bookmark = self._marked or self._loaded_bookmark(cursor)
        if previous is not None and cursor is not previous and not is_loaded:
            self._is_renewed = True
            if not bookmark.taken:  # it is as the program has made it for this epoch
                bookmark = replace(bookmark, carried={})
        bookmark = self._checked(bookmark, cursor, is_expected=not is_first_call)  # COLLECTIVE

        if cursor is not previous or bookmark is not cursor.bookmark:
            if cursor.can_rewind:
                cursor.seek(bookmark, is_renewed=self._is_renewed)
            else:
                cursor.warnings.append(_CANNOT_REWIND)
        self._cursor = cursor
        self._marked = cursor.bookmark
        self.marked_position = run.state.position
        return cursor

    def close(self) -> None:
        """End the loader's workers."""
        if self._cursor is not None:
            self._cursor.close()
            self._cursor = None

    def _record_of(self, bookmarks: dict[int, dict[str, Any]]) -> dict[str, Any]:
        return {
            "position": list(self.marked_position),
            "processes": self._run.world.size,
            "bookmarks": bookmarks,
            "is_renewed": self._is_renewed,
        }

    def _loaded_bookmark(self, cursor: Cursor) -> Bookmark:
        run = self._run
        if not self._loaded:
            run.state.index = 0  # that of ``batches`` says nothing about this loader
            return replace(cursor.bookmark, epoch=run.state.epoch, taken=0, state=None)
        by_rank = self._loaded["bookmarks"]
        if run.world.size == self._loaded["processes"] and run.world.rank in by_rank:
            return Bookmark(**by_rank[run.world.rank])
        return self._from_another_process(Bookmark(**by_rank[min(by_rank)]), cursor)

    def _from_another_process(self, other: Bookmark, cursor: Cursor) -> Bookmark:
        run = self._run
        # Samplers deal examples to the processes in turn, so the same number of them is skipped.
        processes = self._loaded["processes"]
        batch_size = cursor.bookmark.batch_size
        saved_per_batch = processes
        per_batch = run.world.size
        if other.batch_size and batch_size:
            saved_per_batch *= other.batch_size
            per_batch *= batch_size
        run.state.index = run.state.index * saved_per_batch // per_batch
        carried = cursor.own_part_of(other.carried)
        if run.state.index and processes != run.world.size:
            message = (
                f"The run was saved on {processes} process(es) and goes on with {run.world.size}, "
                f"so the resume is not exact. Each skips {run.state.index:,} batches, and this "
                "epoch may repeat or miss some examples."
            )
            details = {"saved": processes, "requested": run.world.size}
            cursor.warnings.append(PendingEvent("other_processes", message, details))
        elif len(carried) < len(other.carried):
            cursor.warnings.append(_FROM_ANOTHER_PROCESS)
        return Bookmark(other.epoch, run.state.index, carried=carried)

    def _checked(self, bookmark: Bookmark, cursor: Cursor, *, is_expected: bool) -> Bookmark:
        """Start the epoch again if the bookmark is from other data, and that is allowed."""
        run = self._run
        changes = run.world.all_gather(_change(bookmark, cursor.bookmark))  # COLLECTIVE
        change = next(filter(None, changes), None)
        if change is None:
            return bookmark
        is_within_epoch = run.state.index > 0
        if not is_expected:
            if is_within_epoch and not run.requested.accept_changes:
                raise changed_settings_error(change.description)
            if is_within_epoch or not self._is_renewed:
                run.log_event(run.state.step, change.event(restarts_epoch=True))
        run.state.index = 0
        return Bookmark(bookmark.epoch, carried={} if is_within_epoch else bookmark.carried)


def _change(saved: Bookmark, present: Bookmark) -> Change | None:
    if saved.examples is not None and saved.examples != present.examples:
        return Change.of("the data's length", saved=saved.examples, requested=present.examples)
    if saved.batch_size is not None and saved.batch_size != present.batch_size:
        return Change.of("the batch size", saved=saved.batch_size, requested=present.batch_size)
    return None
