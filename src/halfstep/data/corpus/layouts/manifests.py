"""JSON manifests with an object per utterance: NeMo's, and Hugging Face's ``metadata.jsonl``."""

import functools
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from halfstep.data.corpus.layouts import columns
from halfstep.data.corpus.layouts.locate import above
from halfstep.data.corpus.utterance import Corpus
from halfstep.data.text.textfile import read_lines

SUFFIXES = (".json", ".jsonl", ".ndjson", ".manifest")

Entry = tuple[str, dict[str, Any] | str]
"""Where it stands in the file, and the object or why there is none."""


def entries(path: Path, encoding: str | None = None) -> Iterator[Entry]:
    """The objects of a file that has one on each line, or one list, or one mapping by id."""
    lines = read_lines(path, encoding)
    whole = _parsed("\n".join(lines))
    if isinstance(whole, dict) and all(isinstance(part, dict) for part in whole.values()):
        whole = [{"id": key} | part for key, part in whole.items()]
    if isinstance(whole, list):
        found = ((f"{path} entry {number}", part) for number, part in enumerate(whole, 1))
    elif isinstance(whole, dict):
        found = ((str(path), part) for part in [whole])
    else:
        numbered = ((n, line.strip().rstrip(",")) for n, line in enumerate(lines, 1))
        found = ((f"{path} line {n}", _parsed(line)) for n, line in numbered if line.strip("[]"))
    for where, value in found:
        cause = f"it is not JSON ({value})" if isinstance(value, Exception) else "it is no object"
        yield where, value if isinstance(value, dict) else cause


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        return ValueError(f"{error.msg.lower()} at column {error.colno}")
    except (ValueError, RecursionError) as error:
        return error


def keys_in(path: Path) -> list[str]:
    """Those at the file's start, which tell a manifest from other JSON."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            start = file.read(1 << 16).replace(b"\0", b"").decode(errors="replace")
    except (OSError, EOFError, zlib.error):
        return ["path", "text"]  # so that it is read, and its damage named
    return re.findall(r'"([^"\\]{1,40})"\s*:', start)


def read(path: Path, found: list[Entry]) -> Corpus:
    roles = functools.cache(columns.roles)

    def row(entry: dict[str, Any]) -> columns.Row:
        keys = tuple(entry)
        return {role: _text(entry[keys[at]]) for role, at in roles(keys).items()}

    rows = ((where, entry if isinstance(entry, str) else row(entry)) for where, entry in found)
    return columns.corpus(rows, above(path), is_manifest=True)


def _text(value: Any) -> str:
    value = value.get("path") if isinstance(value, dict) else value  # as `datasets` writes audio
    return "" if value is None else str(value).encode(errors="replace").decode()
