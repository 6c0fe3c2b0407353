"""Telling whether a corpus is in shards or on a server, and in which format."""

import itertools
import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from halfstep.data.corpus.columns import MANY_UTTERANCES
from halfstep.data.corpus.read_options import ReadOptions
from halfstep.data.corpus.records import Corpus
from halfstep.data.corpus.sharded import finding, manifests, patterns, splitting, webdataset
from halfstep.data.corpus.sharded.finding import (
    LIST_SUFFIXES,
    SHARD_SUFFIXES,
    TABLE_SUFFIXES,
    Found,
)
from halfstep.data.corpus.sharded.listing import Lister
from halfstep.data.corpus.sharded.manifests import NEMO_MANIFEST, NEMO_PARTS, SHAR_AUDIO, SHAR_CUTS
from halfstep.data.corpus.split_names import split_kind
from halfstep.data.shards import clips, tars
from halfstep.data.shards.shard import suffix_of
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import remote

_COMPANION = re.compile(
    r"(readme|licen[cs]e).*|.*\.(md|ya?ml|py|idx|index|lock|log)|(dataset_\w+|state|sizes)\.json"
    r"|\w+\.\d+\.jsonl(\.gz)?|tarred_audio_manifest\.json|manifest_\d+\.json",
    re.IGNORECASE,
)
"""The files that may lie among shards, and that make no corpus of another layout."""

_Layout = Literal["tables", "tars", "shar", "lists"]
"""What describes a corpus: Parquet or Arrow files, its tars, Lhotse's cuts, or any other list."""


def recognises(source: Path) -> bool:
    """Tell whether an argument names shards, or remote data, and nothing else."""
    if remote.is_url(source):
        return True
    if not os.path.exists(source):  # noqa: PTH110, since a pattern may be too long for a name
        is_special = patterns.is_pattern(str(source)) or finding.with_config(source) is not None
        return is_special or remote.is_hub_name(source)
    if not source.is_dir():
        return recognises_file(source)
    has_shards = False
    for _, names in finding.walk(str(source)):
        for name in names:
            if suffix_of(name) in SHARD_SUFFIXES:
                has_shards = True
            elif not _COMPANION.fullmatch(name):
                return False
    return has_shards


def recognises_file(path: Path) -> bool:
    """Tell whether a local file is a shard, or the manifest of some."""
    if suffix_of(path.name) in SHARD_SUFFIXES:
        return True
    if SHAR_CUTS.fullmatch(path.name):
        return any(path.parent.glob("recording.*.tar"))
    is_json = suffix_of(path.name).startswith(".json") and path.is_file()
    return is_json and manifests.is_tarred(path)


def has_shards(folder: Path) -> bool:
    """Tell whether a folder that has other files too has shards. A ``.tar.gz`` is an archive."""
    names = itertools.chain.from_iterable(names for _, names in finding.walk(str(folder)))
    return any(suffix_of(name) in (*TABLE_SUFFIXES, ".tar") for name in names)


def read(source: Path, options: ReadOptions) -> Corpus:
    """Read all splits. A shard that is missing or damaged is a problem, and comes first."""
    found = finding.find(source)
    layout, names = _layout_of(found)
    splits, notes = splitting.choose(found, names)
    if found.is_folder and layout != "lists":
        splits |= _missing(splits)
    if not splits:
        raise UsageError(f"{found.label} has no Parquet, Arrow or tar shards, and no list.")
    lister = Lister({found.location(name): split for name, split in splits.items()})

    if layout == "tables":
        clips.require_pyarrow()
        from halfstep.data.corpus.sharded import datasets

        corpus = datasets.read(found, lister, options)
    elif layout == "tars":
        corpus = _read_tars(found, lister, options)
    else:
        corpus = manifests.read(found, lister, options)

    if layout != "lists":
        notes.insert(0, f"It has {len(splits):,} shard(s).")
    notes += splitting.notes_on_other_splits(splits)
    corpus.readings = [
        replace(reading, notes=(*notes, *found.notes, *reading.notes))
        for reading in corpus.readings
    ]
    corpus.problems = list(dict.fromkeys(lister.problems)) + corpus.problems
    if len(corpus.utterances) < MANY_UTTERANCES:
        corpus.utterances = list(corpus.utterances)
    return corpus


def _layout_of(found: Found) -> tuple[_Layout, list[str]]:
    """Give the kind of the files that describe the corpus, and their names."""
    names = [name for name in found.names if "/." not in f"/{name}" or not found.is_folder]

    def ending_in(suffixes: Sequence[str]) -> list[str]:
        return [name for name in names if suffix_of(found.location(name)) in suffixes]

    cuts = [name for name in names if SHAR_CUTS.fullmatch(name)]
    spellings = [suffix_of(name) for name in cuts] or [".jsonl.gz"]
    of_audio = [
        SHAR_AUDIO.sub(rf"\g<folder>cuts.\g<number>{spellings[0]}", name)
        for name in names
        if SHAR_AUDIO.fullmatch(name)
    ]
    if of_audio or (cuts and not found.is_folder):
        return "shar", sorted({*cuts, *of_audio})
    for suffix in TABLE_SUFFIXES:
        if ending_in([suffix]):
            return "tables", ending_in([suffix])

    lists = ending_in(LIST_SUFFIXES)
    shards = ending_in(tars.SUFFIXES)
    if not found.is_folder:
        return ("tars", shards) if shards else ("lists", names)
    if not shards:
        stems = {name: posixpath.basename(name).partition(".")[0] for name in lists}
        by_split = [name for name in lists if split_kind(stems[name])]
        return "lists", by_split or [n for n in lists if stems[n] in ("metadata", "manifest")]
    of_nemo = [name for name in lists if posixpath.basename(name) == NEMO_MANIFEST]
    of_nemo = of_nemo or [name for name in lists if NEMO_PARTS in name.split("/")]
    return ("lists", of_nemo) if of_nemo else ("tars", shards)


def _missing(splits: splitting.Splits) -> splitting.Splits:
    """Give the shards that a folder's numbering lacks, each with the split of its series."""
    split_of_series = {patterns.series_of(name): split for name, split in splits.items()}
    return {name: split_of_series[patterns.series_of(name)] for name in patterns.gaps(splits)}


def _read_tars(found: Found, lister: Lister, options: ReadOptions) -> Corpus:
    """Read tars as a WebDataset, or as NeMo's if the user named them beside its manifest."""
    if found.is_folder:
        return webdataset.read(found, lister, options)
    by_folder: dict[str, list[str]] = {}
    for location in lister.splits:
        by_folder.setdefault(posixpath.dirname(location.partition("?")[0]), []).append(location)
    beside = [f"{folder}/{NEMO_MANIFEST}" for folder in by_folder]
    present = lister.look_at(beside, quietly=True)
    if not present:
        return webdataset.read(found, lister, options)
    corpus = Corpus()
    for manifest, chosen in zip(beside, by_folder.values(), strict=True):
        own = Lister({manifest: lister.splits[chosen[0]]})
        corpus.add(manifests.read(found, own, options, only_tars=chosen))
        lister.problems += own.problems
    return corpus
