"""Turning the rows of a list into utterances, whatever the file's format.

Functions here return a ``str``, the cause, for a row that cannot be used.
"""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from halfstep.data import audio
from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts.locate import is_file, locate
from halfstep.data.corpus.records import Corpus, Utterance
from halfstep.data.corpus.split_names import split_kind
from halfstep.data.text.encodings import UNDECODABLE

Row = dict[str, str]
"""A row's fields, by the roles of ``columns``."""

_SEGMENT_ROLES = ("start", "end", "startms", "endms")
_TIME_ROLES = (*_SEGMENT_ROLES, "stop", "duration")


def corpus_from_rows(
    rows: Iterable[tuple[str, Row | str]], folders: Sequence[Path], is_manifest: bool = False
) -> Corpus:
    """Make a corpus from each row's place in its file, and its fields or why it has none.

    Audio is looked for in ``folders``. A manifest's times are always trusted.
    """
    stripped = [(where, _strip(row)) for where, row in rows]
    rows_per_path = Counter(row.get("path") for _, row in stripped if isinstance(row, dict))
    corpus = Corpus()
    for where, row in stripped:
        if isinstance(row, str):
            corpus.add_problem(where, row)
        else:
            is_repeated = rows_per_path[row.get("path")] > 1
            result = _utterance(row, folders, is_manifest=is_manifest, is_repeated=is_repeated)
            corpus.add_result(where, result)
    return corpus


def parse_seconds(text: str) -> float:
    """Parse ``1.5``, ``1,5`` or ``00:01:02.5``, or raise ``ValueError``."""
    plain = unicodedata.normalize("NFKC", text).replace(",", ".")
    parts = [float(part) for part in plain.split(":")]
    if len(parts) > 3 or not all(0 <= part < math.inf for part in parts):
        raise ValueError(text)
    return float(sum(part * 60**place for place, part in enumerate(reversed(parts))))


def _strip(row: Row | str) -> Row | str:
    if isinstance(row, str):
        return row
    return {role: value.strip() for role, value in row.items()}


def _utterance(
    row: Row, folders: Sequence[Path], *, is_manifest: bool, is_repeated: bool
) -> Utterance | str:
    if not row.get("path"):
        return "it names no audio file"
    text = row.get("text", "")
    if UNDECODABLE in text:
        return f"the text of {row['path']} has bytes that are not text in UTF-8"
    path = locate(row["path"], folders)
    split = row.get("split", "").lower()
    if split and not split_kind(split):
        return f"its split '{split}' is none of train, dev and test"
    source = _source(path, row, is_manifest=is_manifest, is_repeated=is_repeated)
    if isinstance(source, str):
        return source

    name = path.stem if is_file(path) or path.suffix else path.name
    if is_repeated and source.start:
        name = f"{name}-{source.start:g}"
    speaker = unicodedata.normalize("NFC", row.get("speaker", ""))
    language = row.get("language") or None
    return Utterance(row.get("id") or name, source, text, speaker or None, split or None, language)


def _source(path: Path, row: Row, *, is_manifest: bool, is_repeated: bool) -> Source | str:
    """Return the whole file, or the segment that the row's times give.

    A list may give a clip's old times in the recording that it was cut from. So for a file that
    it names only once, times count only if they lie within the file.
    """
    has_segment = any(row.get(role) for role in _SEGMENT_ROLES)
    if not has_segment and not is_manifest:
        return Source(path)
    trusts_times = is_manifest or is_repeated
    times = _parse_times(row)
    if isinstance(times, str):
        return times if trusts_times else Source(path)
    if not has_segment:
        return Source(path, declared_seconds=times.get("duration"))

    segment = "its start is empty" if row.get("start") == "" else _segment(path, times)
    if trusts_times:
        return segment
    if isinstance(segment, Source) and segment.end and audio.reaches(path, segment.end):
        return segment
    return Source(path)


def _parse_times(row: Row) -> dict[str, float] | str:
    """Return the row's ``start``, ``end``, ``stop`` and ``duration`` in seconds, where given."""
    times = {}
    for role in _TIME_ROLES:
        if not row.get(role):
            continue
        units_per_second = 1000 if role.endswith("ms") else 1
        try:
            times[role.removesuffix("ms")] = parse_seconds(row[role]) / units_per_second
        except ValueError:
            return f"its {role}, '{row[role][:40]}', is not a time in seconds"
    return times


def _segment(path: Path, times: dict[str, float]) -> Source | str:
    start = times.get("start", 0.0)
    stop = times.get("stop")
    duration = times.get("duration")
    if duration and stop is not None and stop - start > 100 * duration:
        # SpeechBrain counts start and stop in samples, and only the duration in seconds.
        start *= duration / (stop - start)
        stop = None

    end = times.get("end", stop)
    if end is None and duration is not None:
        end = start + duration
    if end is not None and end <= start:
        return f"it ends at {end:g} s, which is not after its start at {start:g} s"
    return Source(path, start, end)
