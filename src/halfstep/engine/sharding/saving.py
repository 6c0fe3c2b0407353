"""A sharded run's checkpoints: which process writes what, and how they learn the outcome.

``bundle.read`` joins the parts again, so nothing that reads a checkpoint knows of the sharding.
"""

import time
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from halfstep.checkpoint import bundle, parts
from halfstep.checkpoint.bundle import Bundle
from halfstep.checkpoint.codec import Tensors
from halfstep.checkpoint.store import CheckpointStore
from halfstep.runtime import distributed, row_shards
from halfstep.runtime.distributed import World
from halfstep.runtime.errors import UsageError

_FILE_SYSTEM_LAG_SECONDS = 60.0
"""How long a file that one host has written may take to show on another."""
_FOLDER_CHECK_SECONDS = 15.0
_GRACE_AFTER_A_FAILURE_SECONDS = 10.0
_POLL_SECONDS = 0.1


class _Contents(NamedTuple):
    """What one process has for a checkpoint."""

    training: Any
    whole: dict[str, list[str]]
    """The names of the tensors that it has whole, by file stem."""


def require_shared_folder(folder: Path, world: World) -> None:
    """Refuse a run folder that some host cannot see, before any training is lost to that."""
    marker = folder / f".shared-{world.all_gather(uuid.uuid4().hex)[0]}"  # COLLECTIVE
    if world.is_main:
        marker.touch()
    try:
        world.barrier()  # COLLECTIVE
        deadline = time.monotonic() + _FOLDER_CHECK_SECONDS
        while not _is_listed(marker) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        sees_it = world.all_gather(_is_listed(marker))  # COLLECTIVE
    finally:
        if world.is_main:
            marker.unlink(missing_ok=True)
    if not all(sees_it):
        raise UsageError(
            f"Rank {sees_it.index(False)} does not see the files of rank 0 in {folder}. With "
            "--shard, each process saves its part there, so use a folder that all hosts share."
        )


def _is_listed(path: Path) -> bool:
    return path.parent.is_dir() and path in path.parent.iterdir()


class PartWriter:
    """Writes this process's part of each checkpoint, in the store's background thread."""

    def __init__(self, store: CheckpointStore, world: World) -> None:
        self._store = store
        self._world = world
        self._patience = parts.Patience(deadline=0)

    def own_part(self, step: int, checkpoint: Bundle) -> Bundle:
        """Cut what this process has down to what it must write. All processes must call it.

        That is its rows of each sharded tensor, and each whole tensor that no lower rank has.
        """
        world = self._world
        if world.is_main:
            bundle.discard_partial(self._store.path(step))  # of a save of this step that failed
        whole = {
            stem: [name for name, tensor in tensors.items() if not row_shards.is_sharded(tensor)]
            for stem, tensors in checkpoint.tensors.items()
        }
        by_rank = world.all_gather(_Contents(checkpoint.state["training"], whole))  # COLLECTIVE

        files: dict[str, Tensors] = {}
        for stem, tensors in checkpoint.tensors.items():
            names_by_rank = [set(contents.whole[stem]) for contents in by_rank]
            of_lower_ranks = set[str]().union(*names_by_rank[: world.rank])
            own = {n: row_shards.local(t) for n, t in tensors.items() if n not in of_lower_ranks}
            has_rows = len(whole[stem]) < len(tensors)
            if has_rows or not all(names <= names_by_rank[0] for names in names_by_rank):
                files[bundle.part_stem(stem, world.rank)] = own
            elif world.is_main:
                files[stem] = own

        training = by_rank[0].training
        for contents in by_rank[1:]:
            training = _merged(training, contents.training)
        return Bundle(checkpoint.state | {"training": training}, files)

    def save(
        self, step: int, part: Bundle, keep: Collection[int], before_writing: Callable[[], None]
    ) -> None:
        """Start writing. Rank 0 then waits for all parts, completes the checkpoint, and prunes."""
        folder = self._store.path(step)
        patience = parts.Patience(time.monotonic() + distributed.timeout().total_seconds())
        self._patience = patience

        def write() -> None:
            before_writing()
            parts.write_part(folder, self._world.rank, part.tensors)

        def write_and_complete() -> None:
            try:
                write()
                parts.complete(folder, part.state, self._world.size, patience)
            finally:
                bundle.discard_partial(folder)
            self._store.prune(keep)

        self._store.start(write_and_complete if self._world.is_main else write)

    def finish(self, wait: bool) -> None:
        """Take the outcome of the save in progress. With ``wait``, all processes must call it.

        Rank 0 raises ``OSError`` if any part has failed.
        """
        if wait:
            self._hear_from_the_others()
        if self._world.is_main:
            self._store.finish(wait)

    def close(self, *, is_failing: bool) -> None:
        """Wait for the save in progress, without a collective call, since a rank may be dead."""
        if not self._world.is_main:
            with suppress(OSError):  # rank 0 reports the missing part
                self._store.finish()
            return
        if is_failing:
            self._patience.end_within(_GRACE_AFTER_A_FAILURE_SECONDS)
        self._store.finish()

    def _hear_from_the_others(self) -> None:
        """Wait until the other ranks have written, which notices at once if one has died."""
        failure = None
        if not self._world.is_main:
            try:
                self._store.finish()
            except OSError as error:
                failure = f"rank {self._world.rank}: {error.strerror or error}"
        failure = next(filter(None, self._world.all_gather(failure)), None)  # COLLECTIVE
        self._patience.end_within(0 if failure else _FILE_SYSTEM_LAG_SECONDS, failure)


def _merged(first: Any, second: Any) -> Any:
    """Add to one result of ``codec.encode`` the entries of mappings that only another has."""
    if not isinstance(first, dict) or not isinstance(second, dict):
        return first
    if "$dict" in first and "$dict" in second:
        keys = [key for key, _ in first["$dict"]]
        return {"$dict": first["$dict"] + [pair for pair in second["$dict"] if pair[0] not in keys]}
    if not first or not second:
        return first or second
    if any(key.startswith("$") for key in (*first, *second)):
        return first
    return second | {key: _merged(value, second.get(key)) for key, value in first.items()}
