"""Corpora that a manifest describes: NeMo's tarred sets, Lhotse Shar, and lists on a server.

The tars are not opened here. A clip is looked up in its tar when it is first read.
"""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from halfstep.data.audio.members import Member
from halfstep.data.audio.source import BadShard
from halfstep.data.corpus.layouts import lhotse
from halfstep.data.corpus.lists import manifests, rows, text_lists
from halfstep.data.corpus.lists.manifests import Entry, JsonObject
from halfstep.data.corpus.locate import AudioFinder, manifest_folders
from halfstep.data.corpus.read_options import ReadOptions
from halfstep.data.corpus.reading import Reading, quote
from halfstep.data.corpus.records import Corpus, Problem, concatenate
from halfstep.data.corpus.sharded import as_list, patterns
from halfstep.data.corpus.sharded.finding import Found
from halfstep.data.corpus.sharded.listing import Lister, lines_of
from halfstep.data.shards import tars
from halfstep.data.shards.shard import Shard, suffix_of
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import remote

NEMO_MANIFEST = "tarred_audio_manifest.json"
NEMO_PARTS = "sharded_manifests"
SHAR_CUTS = re.compile(r"(?P<folder>.*/|)cuts\.(?P<number>\d+)\.jsonl(?:\.gz)?")
SHAR_AUDIO = re.compile(r"(?P<folder>.*/|)recording\.(?P<number>\d+)\.tar")

_NEMO_PATH = "audio_filepath"
_MAX_LINE_BYTES = 1 << 20


def read(
    found: Found, lister: Lister, options: ReadOptions, only_tars: Sequence[str] | None = None
) -> Corpus:
    """Make a corpus of the lister's manifests. ``only_tars`` are those that the user chose."""
    shards = lister.look_at(list(lister.splits))
    is_shar = all(SHAR_CUTS.fullmatch(location) for location in lister.splits)
    read_lines = partial(_lines if is_shar else lines_of, encoding=options.encoding)
    listed = dict(lister.each(read_lines, shards))
    if is_shar:
        return _shar(found, lister, listed)
    if only_tars or any(map(_is_nemos, listed.items())):
        return _nemo(found, lister, listed, options, only_tars)
    return concatenate(
        _plain_list(shard, lines, options).as_split(lister.splits[shard.location])
        for shard, lines in listed.items()
    )


def is_tarred(manifest: Path) -> bool:
    """Tell whether a local manifest is NeMo's for the tars beside it, and not for loose files."""
    keys = manifests.leading_keys(manifest)
    folder = Path(_folder_of_tars(manifest.absolute().as_posix()))
    if _NEMO_PATH not in keys or not any(folder.glob("*.tar")):
        return False
    if manifest.name == NEMO_MANIFEST or "shard_id" in keys:
        return True
    with suppress(OSError, ValueError, KeyError, TypeError), manifest.open("rb") as file:
        first = str(json.loads(file.readline(_MAX_LINE_BYTES))[_NEMO_PATH])
        is_loose = AudioFinder(manifest_folders(manifest)).locate(first).is_file()
        return not is_loose and any(map(patterns.numbered, map(str, folder.glob("*.tar"))))
    return False


def _lines(shard: Shard, encoding: str | None) -> list[str]:
    """Read one of many manifests, which are shards like any other."""
    try:
        return lines_of(shard, encoding)
    except remote.Unreachable:
        raise
    except UsageError as error:
        raise BadShard(str(error).rstrip(".")) from None


def _entries(shard: Shard, lines: Sequence[str]) -> list[Entry]:
    path = Path(shard.location)
    return [
        Entry(where.replace(str(path), shard.location, 1), content)
        for where, content in manifests.parse_entries(path, lines)
    ]


def _plain_list(shard: Shard, lines: Sequence[str], options: ReadOptions) -> Corpus:
    path = Path(shard.location)
    if suffix_of(shard.location).startswith(".json") or manifests.recognises(lines):
        entries = _entries(shard, lines)
        if lhotse.recognises(entries):
            return lhotse.read(path, entries, options.encoding)
        table = manifests.as_table(path, entries)
    else:
        table = text_lists.parse(path, lines, options)
    if shard.is_remote:
        table = replace(table, name=shard.location, folders=table.folders[:1])
    return rows.read(table, options, "a JSON manifest" if table.is_json else "a list")


def _shar(found: Found, lister: Lister, listed: Mapping[Shard, Sequence[str]]) -> Corpus:
    tar_of = {}
    for cuts in listed:
        tar_of[cuts] = SHAR_CUTS.sub(r"\g<folder>recording.\g<number>.tar", cuts.location)
        lister.splits[tar_of[cuts]] = lister.splits[cuts.location]
    present = {tar.location: tar for tar in lister.look_at(list(tar_of.values()))}

    corpus = Corpus()
    for cuts, lines in listed.items():
        if tar_of[cuts] in present:
            entries = _entries(cuts, lines)
            for entry in entries:
                _point_into(present[tar_of[cuts]], entry)
            part = lhotse.read(Path(cuts.location), entries)
            corpus.add(replace(part, readings=[]).as_split(lister.splits[cuts.location]))
    return corpus.read_as(Reading(source=found.label, layout="Lhotse Shar"))


def _point_into(tar: Shard, entry: Entry) -> None:
    """Replace a cut's placeholder for its audio. Lhotse's reader names a cut that has none."""
    if isinstance(entry.content, str):
        return
    with suppress(KeyError, TypeError):
        name = f"{entry.content['id']}{tars.ANY_AUDIO}"
        for source in entry.content["recording"]["sources"]:
            if source["type"] == "shar":
                source["type"] = "file"
                source["source"] = Member(tar.location, "named", tar.stamp, "", name).path


def _is_nemos(manifest: tuple[Shard, Sequence[str]]) -> bool:
    shard, lines = manifest
    if not shard.is_remote:
        return is_tarred(Path(shard.location))
    return shard.location.endswith(NEMO_MANIFEST) or any('"shard_id"' in line for line in lines[:9])


def _folder_of_tars(manifest: str) -> str:
    return posixpath.dirname(manifest.partition("?")[0]).removesuffix(f"/{NEMO_PARTS}")


def _nemo(
    found: Found,
    lister: Lister,
    listed: Mapping[Shard, Sequence[str]],
    options: ReadOptions,
    only_tars: Sequence[str] | None,
) -> Corpus:
    entries = []
    splits = []
    problems = []
    for manifest, lines in listed.items():
        folder = _folder_of_tars(manifest.location)
        known = only_tars or _tars_in(folder, found)
        split = lister.splits[manifest.location]
        lister.splits |= dict.fromkeys(known, split)
        tarred = _TarredSet(lister, folder, known, is_choice=bool(only_tars))
        for entry in tarred.located(_entries(manifest, lines)):
            if isinstance(entry.content, str):
                problems.append(Problem(entry.where, entry.content, split))
            else:
                entries.append(entry)
                splits.append(split)
    table = manifests.as_table(Path(found.root, NEMO_MANIFEST), entries)
    table = replace(table, name=found.label, problems=problems)
    return as_list.read(table, splits, options, "NeMo's tarred set", _NEMO_PATH)


def _tars_in(folder: str, found: Found) -> list[str]:
    locations = list(map(found.location, found.names))
    if not remote.is_url(folder):
        locations = [f"{folder}/{name}" for name in sorted(os.listdir(folder))]  # noqa: PTH208
    in_folder = [each for each in locations if posixpath.dirname(each) == folder]
    return [each for each in in_folder if suffix_of(each) in tars.SUFFIXES]


def _shard_number(entry: JsonObject) -> str | None:
    number = entry.get("shard_id")
    return None if number is None else str(number)


class _TarredSet:
    """Finds the tar of each entry of a NeMo manifest."""

    def __init__(self, lister: Lister, folder: str, known: Sequence[str], is_choice: bool) -> None:
        self._lister = lister
        self._folder = folder
        self._known = known
        self._is_choice = is_choice
        self._by_number: dict[str, str] = {}
        for location in sorted(known, key=lambda each: "/audio_" in each):
            parts = patterns.numbered(location)
            if parts:
                self._by_number[str(int(parts.number))] = location

    def located(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        """Yield the entries with paths into their tars. Those of a missing tar are dropped."""
        objects = [content for _, content in entries if not isinstance(content, str)]
        numbers = dict.fromkeys(map(_shard_number, objects))
        is_unnumbered = None in numbers
        wanted = list(self._known) if is_unnumbered else []
        wanted += filter(None, map(self._tar_numbered, numbers))
        present = {tar.location: tar for tar in self._lister.look_at(list(dict.fromkeys(wanted)))}
        by_member = self._by_member(list(present.values())) if is_unnumbered else {}

        for where, content in entries:
            if isinstance(content, str):
                yield Entry(where, content)
                continue
            name = content.get(_NEMO_PATH)
            number = _shard_number(content)
            content.pop("shard_id", None)  # or it would be named as an unused column
            if content.pop("_skipme", None):
                yield Entry(where, "its manifest marks it with _skipme")
                continue
            if not isinstance(name, str) or not name.strip("/. "):
                yield Entry(where, f"it has no {_NEMO_PATH}")
                continue
            if number is not None and not number.isdecimal():
                yield Entry(where, f"its shard_id, {quote(number)}, is not a shard's number")
                continue
            tar = present.get(self._tar_numbered(number) or "")
            if number is None:
                tar = next(filter(None, map(by_member.get, tars.spellings(name))), None)
                if tar is None and not self._is_choice:
                    yield Entry(where, f"no tar holds {name}")
            if tar:
                member = Member(tar.location, "named", tar.stamp, "", name.lstrip("/"))
                yield Entry(where, content | {_NEMO_PATH: member.path})

    def _tar_numbered(self, number: str | None) -> str | None:
        """Give the tar of a ``shard_id``. For one that is missing, that is its usual name."""
        if number is None:
            return None
        if number in self._by_number or self._is_choice or not number.isdecimal():
            return self._by_number.get(number)
        return f"{self._folder}/audio_{number}.tar"

    def _by_member(self, shards: Sequence[Shard]) -> dict[str, Shard]:
        """Find the tar of each member by listing all, since older manifests do not name it."""
        by_member: dict[str, Shard] = {}
        for shard, contents in self._lister.each(tars.contents_of, shards):
            self._lister.add_problem(shard.location, contents.damage)
            by_member |= dict.fromkeys((item.name for item in contents.items), shard)
        return by_member
