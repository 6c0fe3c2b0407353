"""Parquet and Arrow files: their small columns, and one row's audio. This imports pyarrow."""

import functools
import io
import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from halfstep.data.audio.source import BadAudio, BadShard
from halfstep.data.shards import audio_columns, buffers
from halfstep.data.shards.audio_columns import AudioColumn
from halfstep.data.shards.buffers import Write
from halfstep.data.shards.shard import Shard, suffix_of
from halfstep.runtime.errors import first_line

_ROWS_AT_ONCE = 16
_READ_BYTES = 8 << 20
_CHEAP_BYTES_PER_ROW = 100
_NUMBER = struct.Struct("<Q")
_SPAN = struct.Struct("<QQ")
_DAMAGE = (pa.ArrowException, OSError, ValueError, KeyError, IndexError, OverflowError)


class Part(NamedTuple):
    """A row group of a Parquet file, or a record batch of an Arrow file."""

    number: int
    first_row: int
    cells: dict[str, list[Any]]
    """By name, the columns of strings and numbers. A struct's members are ``outer.inner``."""
    has_audio: list[bool]
    """Whether each row holds audio, and not only a path."""


def kind_of(shard: Shard) -> Any:
    """Give the kind of member that its rows are."""
    return "parquet" if suffix_of(shard.location) == ".parquet" else "arrow"


def schema_of(shard: Shard) -> Any:
    """Give a file's Arrow schema, or raise ``BadShard``."""
    with _naming_damage():
        if kind_of(shard) == "arrow":
            return _open_arrow(shard).schema
        with shard.open(sparsely=True) as file:
            return _open_parquet(file).schema_arrow


def parts_of(shard: Shard, audio: AudioColumn | None) -> tuple[list[Part], str | None]:
    """Read all but the audio, or raise ``BadShard``. Also give why some rows are lost, if so."""

    def compute() -> tuple[list[Part], str | None]:
        with _naming_damage():
            if kind_of(shard) == "arrow":
                return _arrow_parts(shard, audio)
            return _parquet_parts(shard, audio)

    if not shard.is_remote:
        return compute()
    parts, damage = buffers.LISTS.remembered((shard, "table", audio), compute)
    return [Part(*part) for part in parts], damage


def read(shard: Shard, audio: AudioColumn, part: int, row: int) -> bytes:
    """Give the audio of a part's row as the bytes of a file, or raise ``BadAudio``."""
    if kind_of(shard) == "arrow":
        if not shard.is_remote:
            shard.require_unchanged()  # or reading a mapped file that was cut would crash
        with _naming_damage():
            data = audio.encoded(_arrow_file(shard).batch(part), row)
    else:
        make = functools.partial(_decode_group, shard, audio, part)
        with buffers.DATA.open((shard, audio, part), make) as file:
            data = _row_of_group(file, row)
    if not data:
        raise BadAudio("its row holds no audio")
    return data


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise BadShard(f"it is cut short or damaged ({first_line(error).rstrip('.')})") from None


def _part(number: int, first_row: int, table: Any, has_audio: list[bool], schema: Any) -> Part:
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    cells = {
        name: column.to_pylist()
        for name, column in zip(table.column_names, table.columns, strict=True)
        if audio_columns.is_small(column.type)
    }
    for name, classes in audio_columns.class_names(schema).items():
        if name in cells:
            by_number = dict(enumerate(classes))
            cells[name] = [by_number.get(number) for number in cells[name]]
    return Part(number, first_row, cells, has_audio)


def _require_column(schema: Any, audio: AudioColumn | None) -> None:
    if audio and audio.values not in dict(audio_columns.leaves(schema)):
        raise BadShard(f"it lacks the other shards' column {audio.values}")


def _open_parquet(file: Any, buffer_size: int = 0) -> Any:
    return pq.ParquetFile(
        file, pre_buffer=False, buffer_size=buffer_size, page_checksum_verification=True
    )


def _parquet_parts(shard: Shard, audio: AudioColumn | None) -> tuple[list[Part], str | None]:
    parts = []
    damage = None
    with shard.open(sparsely=True) as file:
        parquet = _open_parquet(file)
        schema = parquet.schema_arrow
        _require_column(schema, audio)
        small = [
            name for name, kind in audio_columns.leaves(schema) if audio_columns.is_small(kind)
        ]
        first_row = 0
        for number in range(parquet.num_row_groups):
            count = parquet.metadata.row_group(number).num_rows
            try:
                table = parquet.read_row_group(number, small, use_threads=False)
                has_audio = _has_audio(parquet, number, audio) if audio else [False] * count
                parts.append(_part(number, first_row, table, has_audio, schema))
            except _DAMAGE as error:
                damage = damage or f"it is damaged from row {first_row + 1} ({first_line(error)})"
            first_row += count
    return parts, damage


def _has_audio(parquet: Any, number: int, audio: AudioColumn) -> list[bool]:
    """Tell which rows of a group hold audio. Its statistics spare reading that, as a rule."""
    group = parquet.metadata.row_group(number)
    for chunk in map(group.column, range(group.num_columns)):
        if chunk.path_in_schema == audio.values:
            has_nulls = chunk.is_stats_set and chunk.statistics.null_count
            if has_nulls or chunk.total_uncompressed_size < _CHEAP_BYTES_PER_ROW * group.num_rows:
                table = parquet.read_row_group(number, [audio.values], use_threads=False)
                return audio.is_filled(table)
    return [True] * int(group.num_rows)


def _decode_group(shard: Shard, audio: AudioColumn, number: int, write: Write) -> None:
    """Write a row group's clips, the cause if some are lost, where each starts, and their count.

    Parquet compresses many rows together, so one cannot be read by itself.
    """
    starts = [0]
    damage = ""
    with shard.open(sparsely=True) as file:
        try:
            parquet = _open_parquet(file, _READ_BYTES)
            names = [audio.values, audio.rate] if audio.rate else [audio.values]
            for batch in parquet.iter_batches(_ROWS_AT_ONCE, [number], names, use_threads=False):
                for row in range(batch.num_rows):
                    data = audio.encoded(batch, row)
                    write(data)
                    starts.append(starts[-1] + len(data))
        except _DAMAGE as error:
            damage = f"its row group {number + 1} is damaged ({first_line(error).rstrip('.')})"
    write(json.dumps(damage).encode())
    write(b"".join(map(_NUMBER.pack, [*starts, len(starts) - 1])))


def _row_of_group(file: Any, row: int) -> bytes:
    table_end = file.seek(-_NUMBER.size - len(buffers.SEAL), io.SEEK_END)
    [count] = _NUMBER.unpack(file.read(_NUMBER.size))
    table_start = table_end - _NUMBER.size * (count + 1)
    file.seek(table_start + _NUMBER.size * min(row, count))
    start, end = _SPAN.unpack(file.read(_SPAN.size))
    file.seek(start)
    if row >= count:
        raise BadShard(json.loads(file.read(table_start - start)) or "it has too few rows")
    data: bytes = file.read(end - start)
    return data


def _open_arrow(shard: Shard) -> Any:
    """Map a file in Arrow's streaming format, as ``datasets`` writes it, or in its file format."""
    with shard.open_locally() as file:
        is_stream = file.read(6) != b"ARROW1"
        mapped = pa.memory_map(file.name)
    return pa.ipc.open_stream(mapped) if is_stream else pa.ipc.open_file(mapped)


class _ArrowFile:
    """The record batches of a file. They are views of its map, and so take no memory."""

    def __init__(self, shard: Shard) -> None:
        self.reader = _open_arrow(shard)
        self.damage: str | None = None
        self._streamed = []
        if isinstance(self.reader, pa.ipc.RecordBatchFileReader):
            self.count = self.reader.num_record_batches
            return
        try:
            for batch in self.reader:
                self._streamed.append(batch)
        except _DAMAGE as error:
            rows = sum(map(len, self._streamed))
            self.damage = f"it is cut short or damaged after row {rows} ({first_line(error)})"
        self.count = len(self._streamed)

    def batch(self, number: int) -> Any:
        """Give a record batch."""
        return self._streamed[number] if self._streamed else self.reader.get_batch(number)


_arrow_file = functools.lru_cache(maxsize=32)(_ArrowFile)


def _arrow_parts(shard: Shard, audio: AudioColumn | None) -> tuple[list[Part], str | None]:
    file = _ArrowFile(shard)
    _require_column(file.reader.schema, audio)
    damage = file.damage
    parts = []
    first_row = 0
    for number in range(file.count):
        batch = file.batch(number)
        try:
            batch.validate(full=True)  # a damaged offset would crash the process
            table = pa.Table.from_batches([batch])
            has_audio = audio.is_filled(table) if audio else [False] * len(batch)
            parts.append(_part(number, first_row, table, has_audio, batch.schema))
        except _DAMAGE as error:
            damage = damage or f"it is damaged from row {first_row + 1} ({first_line(error)})"
        first_row += len(batch)
    return parts, damage
