"""Going through many shards at once: in threads, and on the ranks that wait for rank 0."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from halfstep.data.audio.source import BadShard
from halfstep.data.corpus.records import Problem
from halfstep.data.features.progress import with_progress
from halfstep.data.shards.shard import Shard
from halfstep.data.text.textfile import read_lines
from halfstep.runtime import distributed
from halfstep.runtime.system import witnesses

S = TypeVar("S")
T = TypeVar("T")

_THREADS = 8


class Lister:
    """Looks at shards, and keeps the problems with those that are missing or damaged."""

    def __init__(self, splits: Mapping[str, str | None]) -> None:
        """Take the split of each file, by its location."""
        self.splits = dict(splits)
        self.problems: list[Problem] = []

    def add_problem(self, location: str, cause: str | None) -> None:
        """Note what is wrong with a shard, if anything is."""
        if cause:
            self.problems.append(Problem(location, cause, self.splits.get(location)))

    def look_at(self, locations: Sequence[str], quietly: bool = False) -> list[Shard]:
        """Give those that exist. ``quietly`` does not count the others as problems."""
        shards = []
        for location, result in zip(locations, _in_threads(Shard.at, locations), strict=True):
            witnesses.saw(location, "shard", result.stamp if isinstance(result, Shard) else "")
            if isinstance(result, Shard):
                shards.append(result)
            elif not quietly:
                self.add_problem(location, str(result))
        return shards

    def each(
        self, read: Callable[[Shard], T], shards: Sequence[Shard]
    ) -> Iterator[tuple[Shard, T]]:
        """Yield what ``read``, which must be picklable, gives for each shard that it can read."""
        world = distributed.current()
        ranks = world.size if world.has_waiting_ranks else 1

        def results() -> Iterator[T | BadShard]:
            for start in range(0, len(shards), _THREADS * ranks):
                batch = shards[start : start + _THREADS * ranks]
                if ranks == 1:
                    yield from _in_threads(read, batch)
                    continue
                shares = world.with_waiting_ranks(partial(_own_share, read, batch))
                dealt = itertools.chain.from_iterable(itertools.zip_longest(*shares))
                yield from itertools.islice(dealt, len(batch))

        shown = with_progress(results(), len(shards), known=0, ranks=ranks, noun="shards")
        for shard, result in zip(shards, shown, strict=True):
            if isinstance(result, BadShard):
                self.add_problem(shard.location, str(result))
            else:
                yield shard, result


def lines_of(shard: Shard, encoding: str | None) -> list[str]:
    """Read a list or a manifest, wherever it is. Its stamp is its only witness."""
    with shard.open_locally() as file, witnesses.recording():
        return read_lines(Path(file.name), encoding)


def _own_share(read: Callable[[Shard], T], shards: Sequence[Shard]) -> list[T | BadShard]:
    world = distributed.current()
    return _in_threads(read, shards[world.rank :: world.size])


def _in_threads(read: Callable[[S], T], shards: Sequence[S]) -> list[T | BadShard]:
    def attempt(shard: S) -> T | BadShard:
        try:
            return read(shard)
        except BadShard as cause:
            return cause

    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(attempt, shards))
