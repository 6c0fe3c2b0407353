"""Parquet and Arrow files, as the ``datasets`` library writes them. This imports pyarrow."""

import posixpath
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from halfstep.data.audio.members import Member
from halfstep.data.audio.source import BadShard
from halfstep.data.corpus.lists.table import Row, Table
from halfstep.data.corpus.locate import has_audio_extension, manifest_folders
from halfstep.data.corpus.read_options import ReadOptions
from halfstep.data.corpus.records import Corpus
from halfstep.data.corpus.sharded import as_list
from halfstep.data.corpus.sharded.finding import Found
from halfstep.data.corpus.sharded.listing import Lister
from halfstep.data.shards import audio_columns, tables, tars
from halfstep.data.shards.audio_columns import AudioColumn
from halfstep.data.shards.shard import Shard
from halfstep.data.shards.tables import Part
from halfstep.runtime.system import remote


def read(found: Found, lister: Lister, options: ReadOptions) -> Corpus:
    """Make a corpus of the lister's files, whose audio is not read."""
    shards = lister.look_at(list(lister.splits))
    schema = _first_schema(shards, lister)
    if schema is None:
        return Corpus()
    audio = audio_columns.choose(schema, options.columns.get("path"), found.label)
    header = _header(schema, audio)

    rows: list[Row] = []
    splits: list[str | None] = []
    for shard, (parts, damage) in lister.each(partial(tables.parts_of, audio=audio), shards):
        lister.add_problem(shard.location, damage)
        for part in parts:
            rows += _rows(shard, part, header, audio)
        splits += [lister.splits[shard.location]] * (len(rows) - len(splits))

    folders = [Path(found.root)]
    if not remote.is_url(found.root):
        folders = manifest_folders(Path(shards[0].location))
    table = Table(name=found.label, header=list(header), rows=rows, folders=folders)
    layout = tables.kind_of(shards[0]).capitalize()
    return as_list.read(table, splits, options, layout, audio.name if audio else None)


def _first_schema(shards: list[Shard], lister: Lister) -> Any:
    """Give the schema of the first sound file. Those before it are taken off the list."""
    while shards:
        try:
            return tables.schema_of(shards[0])
        except BadShard as cause:
            lister.add_problem(shards.pop(0).location, str(cause))
    return None


def _header(schema: Any, audio: AudioColumn | None) -> dict[str, bool]:
    """Give the columns in their order, each with whether it is read. The audio's are one."""
    header = {}
    for field in schema:
        if audio and field.name == audio.name:
            header[field.name] = True
            continue
        for name, kind in audio_columns.leaves([field]):
            if not audio or name != audio.rate:
                header[name] = audio_columns.is_small(kind)
    return header


def _rows(
    shard: Shard, part: Part, header: dict[str, bool], audio: AudioColumn | None
) -> Iterator[Row]:
    count = len(part.has_audio)
    columns: list[Sequence[object]] = []
    for name, is_read in header.items():
        if audio and name == audio.name:
            columns.append(_audio_cells(shard, part, audio))
        else:
            columns.append(part.cells.get(name, [None if is_read else as_list.UNREAD] * count))
    for number, cells in enumerate(zip(*columns, strict=True), part.first_row + 1):
        yield Row(f"{shard.location} row {number}", cells)


def _audio_cells(shard: Shard, part: Part, audio: AudioColumn) -> list[object]:
    """Give the path into the shard of each row that holds audio, and the row's own otherwise."""
    paths = part.cells.get(f"{audio.name}.path") or [None] * len(part.has_audio)
    stem = posixpath.basename(shard.location.partition("?")[0]).rpartition(".")[0]
    kind = tables.kind_of(shard)
    cells = []
    for row, (has_audio, path) in enumerate(zip(part.has_audio, paths, strict=True)):
        if not has_audio:
            cells.append(path)
            continue
        name = f"{stem}-{part.first_row + row + 1}{tars.ANY_AUDIO}"
        if isinstance(path, str) and has_audio_extension(path):
            name = path.strip().replace("\\", "/").rpartition("::")[2].lstrip("/")
        place = f"{part.number},{row},{audio}"
        cells.append(Member(shard.location, kind, shard.stamp, place, name).path)
    return cells
