"""WebDataset's tars, in which the files of one sample differ only in their extensions."""

import functools
import json
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from halfstep.data.audio.members import Member
from halfstep.data.corpus import columns
from halfstep.data.corpus.lists import headers, manifests
from halfstep.data.corpus.lists.manifests import Entry, JsonObject
from halfstep.data.corpus.read_options import ReadOptions
from halfstep.data.corpus.records import BadRow, Corpus, Problem
from halfstep.data.corpus.sharded import as_list
from halfstep.data.corpus.sharded.finding import Found
from halfstep.data.corpus.sharded.listing import Lister
from halfstep.data.shards import tars
from halfstep.data.shards.tars import Item
from halfstep.data.text.encodings import choose_encoding, is_unicode
from halfstep.runtime.errors import UsageError

_AUDIO = "audio"
"""The column of a sample's only audio, whatever its format."""

Sample = dict[str, Item]
"""By what follows its key, such as ``flac`` or ``clean.wav``, a sample's files."""


def read(found: Found, lister: Lister, options: ReadOptions) -> Corpus:
    """Make a corpus of the lister's tars. A text file or a key of the JSON is a column."""
    entries = []
    splits = []
    problems = []
    seconds = {}
    for shard, contents in lister.each(tars.contents_of, lister.look_at(list(lister.splits))):
        lister.add_problem(shard.location, contents.damage)
        split = lister.splits[shard.location]
        for key, sample in _samples(contents.items).items():
            where = f"{key} in {shard.location}"
            try:
                clip = _clip_of(sample, options.columns.get("path"), found.label)
                place = f"{clip.offset},{clip.size}"
                path = Member(shard.location, "bytes", shard.stamp, place, clip.name).path
                entries.append(Entry(where, {_AUDIO: path} | _cells(sample, clip, options)))
            except BadRow as cause:
                problems.append(Problem(where, str(cause), split))
                continue
            splits.append(split)
            seconds[Path(path).as_posix()] = clip.seconds

    table = manifests.as_table(Path(found.root, "shard"), entries)
    table = replace(table, name=found.label, is_json=False, problems=problems)
    corpus = as_list.read(table, splits, options, "WebDataset", _AUDIO)

    paths = columns.values_of(corpus.utterances, "path")
    listed = columns.values_of(corpus.utterances, "listed_seconds")
    pairs = zip(listed, paths, strict=True)
    filled = [own or seconds.get(Path(path).as_posix()) for own, path in pairs]
    as_list.set_column(corpus, "listed_seconds", filled)
    return corpus


def _samples(items: Sequence[Item]) -> dict[str, Sample]:
    """Group files by their names up to the first dot, or up to the last if that pairs them too."""
    visible = [item for item in items if not posixpath.basename(item.name).startswith((".", "__"))]
    of_audio = {posixpath.splitext(item.name)[0] for item in visible if tars.is_audio(item.name)}
    of_texts = {posixpath.splitext(item.name)[0] for item in visible if item.text is not None}
    paired = of_audio & of_texts
    samples: defaultdict[str, Sample] = defaultdict(dict)
    for item in visible:
        key = posixpath.splitext(item.name)[0]
        while key not in paired and "." in posixpath.basename(key):
            key = key.rpartition(".")[0]
        if key != item.name:
            samples[key][item.name.removeprefix(key + ".").lower()] = item
    return samples


def _clip_of(sample: Sample, chosen: str | None, source: str) -> Item:
    clips = {field: item for field, item in sample.items() if tars.is_audio(item.name)}
    if chosen and chosen.lower() != _AUDIO:
        if chosen.lower() not in clips:
            raise BadRow(f"it has no audio that ends in .{chosen}, as --columns asks")
        return clips[chosen.lower()]
    if len(clips) > 1:
        raise UsageError(
            f"The samples of {source} have several audio files: {', '.join(clips)}. Choose one, "
            f"as in --columns path={next(iter(clips))}."
        )
    if not clips:
        raise BadRow(f"it has no audio file, only {', '.join(sample)}")
    return next(iter(clips.values()))


def _cells(sample: Sample, clip: Item, options: ReadOptions) -> JsonObject:
    cells: JsonObject = {}
    described: JsonObject = {}
    for field, item in sample.items():
        if item is clip:
            continue
        if item.text is None:
            cells[field] = as_list.UNREAD
            continue
        text = _decoded(item.text.encode("latin-1"), options.encoding)
        if not field.endswith("json"):
            cells[field] = " ".join(text.split())
            continue
        try:
            content = json.loads(text, strict=False)
        except (ValueError, RecursionError):
            raise BadRow(f"its {field} is not JSON") from None
        described |= content if isinstance(content, dict) else {field: content}
    for key, value in described.items():
        is_taken = key in cells or _names_audio(key)
        cells[f"json.{key}" if is_taken else key] = value
    return cells


@functools.lru_cache(maxsize=1024)
def _names_audio(key: str) -> bool:
    return bool(headers.columns_named("path", [key]))


def _decoded(raw: bytes, encoding: str | None) -> str:
    """Decode a sample's text file. It is too short for its encoding to be guessed."""
    if encoding is None and not is_unicode(raw):
        raise BadRow("its text is not UTF-8; --encoding says what it is")
    codec = choose_encoding(raw, "A sample's text", encoding)
    return raw.decode(codec, errors="replace").removeprefix("\ufeff")
