"""JSON manifests with an object for each utterance, as NeMo, WeNet and SpeechBrain write them."""

import gzip
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from halfstep.data.corpus.lists import headers
from halfstep.data.corpus.lists.table import MAX_COLUMNS, Row, Table
from halfstep.data.corpus.locate import has_audio_extension, manifest_folders
from halfstep.data.corpus.records import Problem

SUFFIXES = (".json", ".jsonl", ".ndjson", ".manifest")

_START = re.compile(r'\s*\{\s*"')
_LINES_AT_ONCE = 256
_DECODER = json.JSONDecoder(strict=False)

JsonObject = dict[str, Any]


class Entry(NamedTuple):
    """An object of a manifest, or the reason why its line holds none."""

    where: str
    content: JsonObject | str


def recognises(lines: Sequence[str]) -> bool:
    """Tell whether a file is JSON lines, whatever its name: WeNet's is ``data.list``."""
    first = next((line for line in lines if line.strip()), "")
    return _START.match(first) is not None


def parse_entries(path: Path, lines: Sequence[str]) -> Iterator[Entry]:
    """Parse the objects of a file that has one on each line, or one list, or one mapping by id."""
    for where, value in _values(lines, path):
        if isinstance(value, dict):
            yield Entry(where, value)
        elif isinstance(value, Exception):
            yield Entry(where, f"it is not JSON ({value})")
        else:
            yield Entry(where, "it is not a JSON object")


def leading_keys(path: Path) -> list[str]:
    """Return the keys at a file's start, which tell a manifest from other JSON."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            start = file.read(1 << 16)
    except (OSError, EOFError, zlib.error):
        return ["path", "text"]  # so that it is read, and its damage named
    text = start.replace(b"\0", b"").decode(errors="replace")  # UTF-16 has NULs
    return re.findall(r'"([^"\\]{1,40})"\s*:', text)


def as_table(path: Path, entries: Iterable[Entry]) -> Table:
    """Make a table with a column for each key. A nested object's keys give ``wav.file``."""
    column_of: dict[str, int] = {}
    keys: tuple[str, ...] = ()
    rows = []
    problems = []
    for where, content in entries:
        if isinstance(content, str):
            problems.append(Problem(where, content))
            continue
        if tuple(content) == keys and dict not in map(type, content.values()):  # as most are
            rows.append(Row(where, tuple(content.values())))
            continue
        cells: list[object] = [None] * len(column_of)
        for key, value in _members(content):
            if key in column_of:
                cells[column_of[key]] = value
            elif len(column_of) < MAX_COLUMNS:
                column_of[key] = len(cells)
                cells.append(value)
        rows.append(Row(where, cells))
        keys = tuple(column_of)
    table = Table(
        name=str(path),
        header=list(column_of),
        rows=rows,
        folders=manifest_folders(path),
        is_json=True,
        problems=problems,
    )
    return _with_synonyms_merged(_with_synonyms_merged(table, "path"), "text")


def _with_synonyms_merged(table: Table, role: str) -> Table:
    """Make one column of a role's keys if no entry has two, as when manifests were concatenated."""
    columns = headers.columns_named(role, table.header or [])
    if len(columns) < 2:
        return table
    rows = []
    for row in table.rows:
        filled = [column for column in columns if row.cell(column) != ""]
        if len(filled) > 1:
            return table
        cells = [row.cell(column) for column in range(table.width)]
        for column in filled:
            cells[column] = ""
            cells[columns[0]] = row.cell(column)
        rows.append(Row(row.where, cells))
    return replace(table, rows=rows)


def _members(content: JsonObject) -> Iterator[tuple[str, object]]:
    """Yield an object's keys and values, and after each inner object its own."""
    for key, value in content.items():
        if not isinstance(value, dict):
            yield key, value
        elif headers.columns_named("path", [key]):
            # `datasets` and SpeechBrain describe the audio by an object.
            for inner_key, inner_value in value.items():
                is_path = headers.columns_named("path", [inner_key])
                yield (key if is_path else inner_key), inner_value
        else:
            yield key, value
            for inner_key, inner_value in value.items():
                yield f"{key}.{inner_key}", inner_value


def _values(lines: Sequence[str], path: Path) -> Iterator[tuple[str, object]]:
    """Yield each value that should be an utterance's object, with its place in the file."""
    has_several = len(lines) > 1 and lines[1].strip() and isinstance(_parse(lines[0]), dict)
    whole = None if has_several else _parse("\n".join(lines))
    if isinstance(whole, dict):
        whole = _unwrapped(whole)
    if isinstance(whole, list):
        for number, value in enumerate(whole, 1):
            yield f"{path} entry {number}", value
    elif isinstance(whole, dict):
        yield str(path), whole
    else:
        # JSON lines, or a damaged list whose objects have a line each.
        place = f"{path} line "
        for first in range(0, len(lines), _LINES_AT_ONCE):
            block = lines[first : first + _LINES_AT_ONCE]
            for number, value in _parse_lines(block, first + 1):
                yield f"{place}{number}", value


def _parse_lines(lines: Sequence[str], first_number: int) -> Iterable[tuple[int, object]]:
    """Give the number and the value of each line that has any: in one call, if all are sound."""
    if all(line[:1] == "{" and line[-1] == "}" for line in lines):
        values = _parse(f"[{','.join(lines)}]")
        if isinstance(values, list) and len(values) == len(lines):
            return enumerate(values, first_number)
    texts = enumerate((line.strip().rstrip(",") for line in lines), first_number)
    return [(number, _parse(text)) for number, text in texts if text.strip("[]")]


def _unwrapped(whole: JsonObject) -> object:
    """Return the entries that a file's one object holds, or that object if it is itself an entry.

    They may be a mapping by id or by the audio's name, a list under some key, or columns.
    """
    keys = list(whole)
    if any(headers.columns_named(role, keys) for role in ("path", "label")):
        return _rows_of_columns(whole) or whole
    if all(isinstance(value, dict) for value in whole.values()):
        return [{"id": key} | value for key, value in whole.items()]
    if all(map(has_audio_extension, keys)):
        return [{"path": key, "text": value} for key, value in whole.items()]
    lists = [value for value in whole.values() if isinstance(value, list) and value]
    if len(lists) == 1 and isinstance(lists[0][0], dict):
        has_audio = headers.columns_named("path", list(lists[0][0]))
        return lists[0] if has_audio else whole
    return whole


def _rows_of_columns(whole: JsonObject) -> list[JsonObject]:
    """Return the rows if each value is a column: a list, or pandas' mapping by row number."""
    rows: dict[str, JsonObject] = defaultdict(dict)
    for name, column in whole.items():
        if isinstance(column, list):
            column = {str(number): cell for number, cell in enumerate(column)}
        if not isinstance(column, dict) or not all(map(str.isdecimal, column)):
            return []
        for number, cell in column.items():
            rows[number][name] = cell
    return list(rows.values())


def _parse(text: str) -> object:
    """Return the JSON value, or the exception that says why there is none."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        return ValueError(f"{error.msg.lower()} at column {error.colno}")
    except (ValueError, RecursionError) as error:
        return error
