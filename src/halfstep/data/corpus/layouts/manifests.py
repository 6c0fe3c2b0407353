"""JSON manifests with an object per utterance: NeMo's, and Hugging Face's ``metadata.jsonl``."""

import functools
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from halfstep.data.corpus.layouts import columns
from halfstep.data.corpus.layouts.locate import manifest_folders
from halfstep.data.corpus.layouts.rows import Row, corpus_from_rows
from halfstep.data.corpus.records import Corpus
from halfstep.data.text.textfile import read_lines

SUFFIXES = (".json", ".jsonl", ".ndjson", ".manifest")

JsonObject = dict[str, Any]


class Entry(NamedTuple):
    """An object of a manifest, or the reason why its line holds none."""

    where: str
    content: JsonObject | str


def read_entries(path: Path, encoding: str | None = None) -> list[Entry]:
    """Read the objects of a file that has one on each line, or one list, or one mapping by id."""
    entries = []
    for where, value in _values(read_lines(path, encoding), path):
        if isinstance(value, dict):
            entries.append(Entry(where, value))
        elif isinstance(value, Exception):
            entries.append(Entry(where, f"it is not JSON ({value})"))
        else:
            entries.append(Entry(where, "it is not a JSON object"))
    return entries


def leading_keys(path: Path) -> list[str]:
    """Return the keys at a file's start, which tell a manifest from other JSON."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            start = file.read(1 << 16)
    except (OSError, EOFError, zlib.error):
        return ["path", "text"]  # so that it is read, and its damage named
    text = start.replace(b"\0", b"").decode(errors="replace")  # UTF-16 has NULs
    return re.findall(r'"([^"\\]{1,40})"\s*:', text)


def read(path: Path, entries: list[Entry]) -> Corpus:
    """Make a corpus of a manifest's entries, whose keys are read like a list's column names."""
    roles_of = functools.cache(columns.roles_of)

    def as_row(content: JsonObject | str) -> Row | str:
        if isinstance(content, str):
            return content
        keys = tuple(content)
        return {role: _as_text(content[keys[index]]) for role, index in roles_of(keys).items()}

    rows = ((where, as_row(content)) for where, content in entries)
    return corpus_from_rows(rows, manifest_folders(path), is_manifest=True)


def _values(lines: list[str], path: Path) -> Iterator[tuple[str, object]]:
    """Yield each value that should be an utterance's object, with its place in the file."""
    whole = _parse("\n".join(lines))
    if isinstance(whole, dict) and all(isinstance(value, dict) for value in whole.values()):
        whole = [{"id": key} | value for key, value in whole.items()]
    if isinstance(whole, list):
        for number, value in enumerate(whole, 1):
            yield f"{path} entry {number}", value
    elif isinstance(whole, dict):
        yield str(path), whole
    else:
        # JSON lines, or a damaged list whose objects have a line each.
        for number, line in enumerate(lines, 1):
            text = line.strip().rstrip(",")
            if text.strip("[]"):
                yield f"{path} line {number}", _parse(text)


def _parse(text: str) -> object:
    """Return the JSON value, or the exception that says why there is none."""
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        return ValueError(f"{error.msg.lower()} at column {error.colno}")
    except (ValueError, RecursionError) as error:
        return error


def _as_text(value: object) -> str:
    if isinstance(value, dict):
        value = value.get("path")  # as `datasets` writes audio
    if value is None:
        return ""
    return str(value).encode(errors="replace").decode()  # JSON can hold lone surrogates
