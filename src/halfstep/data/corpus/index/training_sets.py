"""Reading a run's data once: a large training set is kept in the index, with its other parts."""

import hashlib
import itertools
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import MISSING, asdict, astuple
from pathlib import Path
from typing import Any, NamedTuple

from halfstep.data.audio import members
from halfstep.data.corpus import columns, locate
from halfstep.data.corpus.columns import UtteranceColumns
from halfstep.data.corpus.index import entries
from halfstep.data.corpus.index.entries import Content, Entry
from halfstep.data.corpus.index.memory import IndexedUtterances
from halfstep.data.corpus.index.stored_columns import Arrays, Numbers, Strings
from halfstep.data.corpus.reading import Reading
from halfstep.data.corpus.records import Corpus, Problem, Utterance
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files, hardware, witnesses

_UTTERANCES = "utterances.index"
_SAMPLED_FILES = 200
_UNUSED_SECONDS = 30 * 24 * 3600
"""An index that no run has opened for so long is deleted when another is made."""


class TrainingSets(NamedTuple):
    """What a run trains and validates on."""

    train: Corpus
    dev: Corpus
    is_held_out: bool
    """Whether ``dev`` was taken out of ``train``."""


def fetch(
    sources: Sequence[Path], settings: object, read: Callable[[], TrainingSets], least: int
) -> TrainingSets:
    """Give what ``read`` gives, from the index if the training set has ``least`` utterances.

    One in shards or on a server is indexed at any size, so that a restart need not go through it.
    ``read`` must depend only on the ``repr`` of ``settings``, on the files that it notes as
    witnesses, and on what the folders among ``sources`` hold.
    """
    key = ascii((Path.cwd(), sources, settings))
    folder = files.cache_dir() / "index" / hashlib.sha256(key.encode()).hexdigest()[:24]
    path = folder / _UTTERANCES
    entry = entries.load(path)
    if entry is not None and entry.fields["count"] < least and not entry.fields["is_sharded"]:
        return read()  # another run wanted it indexed
    if entry is None:
        try:
            with entries.locked(path):
                made = entries.load(path) or _read_and_index(path, sources, read, least)
        finally:
            if not os.path.exists(path):  # noqa: PTH110, since the cache may be out of reach
                shutil.rmtree(folder, ignore_errors=True)
        if isinstance(made, TrainingSets):
            return made
        entry = made
        hardware.return_freed_memory()
    with suppress(OSError):
        os.utime(folder)

    train = IndexedUtterances(_open_columns(entry, "train"), folder, entry.digest)
    dev = UtteranceColumns(_open_columns(entry, "dev"))
    return TrainingSets(
        train=_corpus(train, entry.fields["train"]),
        dev=_corpus(dev, entry.fields["dev"]),
        is_held_out=entry.fields["is_held_out"],
    )


def _read_and_index(
    path: Path, sources: Sequence[Path], read: Callable[[], TrainingSets], least: int
) -> TrainingSets | Entry:
    with entries.watching() as provenance:
        sets = read()
        paths = columns.values_of(sets.train.utterances, "path")
        is_sharded = any(map(members.is_elsewhere, paths))
        if len(sets.train.utterances) < least and not is_sharded:
            return sets
        parts = {"train": sets.train, "dev": sets.dev}
        for corpus in parts.values():
            corpus.utterances = columns.as_columns(corpus.utterances)
            _note_audio(corpus, sources)
        for source in sources:
            if not _is_noted(source, provenance.seen):
                witnesses.note(source)
        _require_some_audio(sets.train.utterances)

    fields: dict[str, Any] = {"is_held_out": sets.is_held_out, "count": len(sets.train.utterances)}
    fields["is_sharded"] = is_sharded
    arrays: Arrays = {}
    for part, corpus in parts.items():
        kinds, packed = _pack_columns(columns.as_columns(corpus.utterances), part)
        arrays |= packed
        fields[part] = {
            "columns": kinds,
            "problems": list(map(astuple, corpus.problems)),
            "readings": list(map(asdict, corpus.readings)),
        }
    _delete_outdated(path.parent)
    return entries.save(path, Content(fields, arrays), provenance)


def _is_noted(source: Path, seen: witnesses.Witnesses) -> bool:
    absolute = source.absolute().as_posix()
    as_shards = any(absolute in seen.get(kind, ()) for kind in ("shard", "names"))
    return as_shards or str(source) in seen.get("content", ())


def _spread(paths: Sequence[str]) -> Sequence[str]:
    return paths[:: len(paths) // _SAMPLED_FILES + 1]


def _note_audio(corpus: Corpus, sources: Sequence[Path]) -> None:
    """Note what shows that the audio has moved, or that a folder has gained or lost files."""
    listed = columns.values_of(corpus.utterances, "path")
    paths = list(itertools.filterfalse(members.is_elsewhere, listed))
    if not paths:
        return
    for path in _spread(paths):
        witnesses.note(path, "presence")
    has_companions = not all(reading.columns for reading in corpus.readings)  # as Kaldi's files
    for source in sources:
        if source.is_dir():
            folders = set(map(Path, set(map(os.path.dirname, paths))))
            for folder in folders.union(*(folder.parents for folder in folders)):
                if folder.is_relative_to(source):
                    witnesses.note(folder)
        elif has_companions:
            witnesses.note(source.parent)


def _require_some_audio(utterances: Sequence[Utterance]) -> None:
    """Refuse a training set whose audio is nowhere, instead of naming each of its clips."""
    paths = columns.values_of(utterances, "path")
    if any(columns.values_of(utterances, "command")) or any(map(locate.is_file, _spread(paths))):
        return
    if not any(map(locate.is_file, set(paths))):
        raise UsageError(
            f"None of the audio of the {len(paths):,} training utterances exists, such as "
            f"{paths[0]}. A list's paths must be absolute, or relative to the list."
        )


def _pack_columns(utterances: UtteranceColumns, part: str) -> tuple[dict[str, str], Arrays]:
    """Give the kind of each column, and their arrays."""
    kinds = {}
    arrays: Arrays = {}
    for name, values in utterances.columns.items():
        types = set(map(type, values)) - {type(None)}
        if types <= {str}:
            kinds[name] = "strings"
            arrays |= Strings.pack(f"{part} {name}", values)
        else:
            is_whole = types == {int} and not isinstance(columns.DEFAULTS[name], float)
            kinds[name] = "integers" if is_whole else "floats"
            arrays |= Numbers.pack(f"{part} {name}", values)
    return kinds, arrays


def _open_columns(entry: Entry, part: str) -> dict[str, Sequence[Any]]:
    opened: dict[str, Sequence[Any]] = {}
    for name, kind in entry.fields[part]["columns"].items():
        if kind == "strings":
            is_optional = columns.DEFAULTS[name] is not MISSING
            opened[name] = Strings(entry, f"{part} {name}", is_optional)
        else:
            opened[name] = Numbers(entry, f"{part} {name}", whole=kind == "integers")
    return opened


def _corpus(utterances: UtteranceColumns, fields: dict[str, Any]) -> Corpus:
    problems = [Problem(*problem) for problem in fields["problems"]]
    return Corpus(utterances, problems, list(map(Reading.from_json, fields["readings"])))


def _delete_outdated(folder: Path) -> None:
    """Delete what was worked out from the last version of this corpus, and unused indexes."""
    with suppress(OSError):
        for path in [*folder.glob("*.index"), *folder.glob(".*.partial")]:
            path.unlink(missing_ok=True)
        for other in folder.parent.iterdir():
            if other != folder and time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(other, ignore_errors=True)
