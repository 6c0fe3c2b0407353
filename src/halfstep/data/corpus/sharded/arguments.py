"""Making one corpus again of the shards that a shell has made many arguments of."""

import itertools
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from halfstep.data.corpus.sharded import patterns, splitting
from halfstep.data.corpus.sharded.finding import SHARD_SUFFIXES
from halfstep.data.corpus.sharded.manifests import NEMO_MANIFEST, SHAR_CUTS
from halfstep.data.corpus.split_names import split_kind
from halfstep.data.shards.shard import suffix_of

Parts = Mapping[Path, str | None]
"""The arguments that make up one corpus, each with the split that its path names."""


def corpora_in(sources: Sequence[Path]) -> Iterator[Parts]:
    """Yield the corpora of a command's arguments.

    Each argument is one, but for neighbouring shards of a training split and of other splits.
    Those are one corpus, as they would be if their pattern had been quoted.
    """
    for are_shards, group in itertools.groupby(_with_series_joined(sources), _is_shard):
        neighbours = list(group)
        splits = _splits_of(neighbours) if are_shards else {}
        kinds = set(map(split_kind, splits.values()))
        if "train" in kinds and not kinds.isdisjoint(("dev", "test")):
            yield splits
        else:
            yield from ({source: None} for source in neighbours)


def _is_shard(source: Path) -> bool:
    return suffix_of(source.name) in SHARD_SUFFIXES or bool(SHAR_CUTS.fullmatch(source.name))


def _splits_of(shards: Sequence[Path]) -> Parts:
    """Tell each shard's split by its path below the folder that they all share."""
    paths = {shard: shard.absolute().as_posix() for shard in shards}
    root = posixpath.commonpath([posixpath.dirname(path) for path in paths.values()])
    return {shard: splitting.named_split(path.removeprefix(root)) for shard, path in paths.items()}


def _with_series_joined(sources: Sequence[Path]) -> Iterator[Path]:
    """Yield a pattern for each run of shards that differ only in their numbers.

    NeMo's manifest is dropped from beside its tars, since it is read with them.
    """
    with_tars = {source.parent for source in sources if suffix_of(source.name) == ".tar"}
    wanted = [
        each for each in sources if each.name != NEMO_MANIFEST or each.parent not in with_tars
    ]
    for series, group in itertools.groupby(wanted, _series_of):
        alike = list(group)
        if series is None or len(alike) == 1:
            yield from alike
        else:
            yield Path(patterns.joined([source.as_posix() for source in alike]))


def _series_of(source: Path) -> tuple[str, str] | None:
    if not _is_shard(source) or patterns.is_pattern(str(source)):
        return None
    return patterns.series_of(source.as_posix())
