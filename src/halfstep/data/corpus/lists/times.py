"""The times in a list: what they count, and whether they refer to its audio files at all."""

import datetime
import math
import re
import statistics
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from halfstep.data import audio
from halfstep.data.audio.source import Source
from halfstep.data.corpus.lists import headers
from halfstep.data.corpus.lists.table import Roles, Row, Table, spread
from halfstep.data.corpus.lists.values import Column
from halfstep.data.corpus.locate import AudioFinder, sample_rate
from halfstep.data.corpus.read_options import plain_role
from halfstep.data.corpus.reading import quote
from halfstep.data.corpus.records import BadRow
from halfstep.runtime.errors import UsageError

_SEGMENT_ROLES = ("start", "end")
_TIME_WITH_UNIT = re.compile(r"(?P<number>[\d.:]+(?:e[-+]?\d+)?) ?(?P<unit>ms|s|sec|secs|seconds)?")
_PLAIN_SECONDS = re.compile(r"[0-9]{1,12}(?:\.[0-9]*)?")
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{2,4}\b")
_MAX_SECONDS = 1e12
_TOO_MANY_SECONDS = 600
"""A list whose usual segment is that long counts in another unit."""


def parse_seconds(value: object) -> float:
    """Parse ``1.5``, ``1,5``, ``1.5s``, ``1500ms`` or ``00:01:02.5``, or raise ``ValueError``."""
    if isinstance(value, float) and 0 < value <= _MAX_SECONDS:
        return value
    if isinstance(value, str) and _PLAIN_SECONDS.fullmatch(value):
        return float(value)
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    plain = unicodedata.normalize("NFKC", str(value)).replace(",", ".").lower()
    match = _TIME_WITH_UNIT.fullmatch(plain)
    if match is None:
        raise ValueError(value)
    parts = [float(part) for part in match["number"].split(":")]
    if len(parts) > 3 or max(parts) > _MAX_SECONDS:
        raise ValueError(value)
    seconds = float(sum(part * 60**place for place, part in enumerate(reversed(parts))))
    return seconds / 1000 if match["unit"] == "ms" else seconds


def settle(
    table: Table, roles: Roles, chosen: Collection[str], finder: AudioFinder
) -> tuple[Roles, list[str]]:
    """Give the roles with their times in the right unit, or without them, and say why if so.

    The roles in ``chosen`` come from ``--columns``, and stay as they are.
    """
    notes = []
    if not any(plain_role(role) in _SEGMENT_ROLES for role in chosen):
        roles = _with_unit(table, _without_dates(table, roles))
        if _are_cut_already(table, roles, finder):
            notes.append("Its files are cut to its times already, so they are taken whole.")
            roles = {role: at for role, at in roles.items() if not _gives_segment(role)}
    plain_roles = set(map(plain_role, roles))
    gives_end = "start" in plain_roles and "end" not in plain_roles
    # Only a program's manifest, with NeMo's key, is held to the length that it gives for a file.
    is_nemos = "duration" in roles and headers.plain(table.label(roles["duration"])) == "duration"
    gives_length = table.is_json and is_nemos and "end" not in plain_roles
    if not (gives_end or gives_length or "duration" in map(plain_role, chosen)):
        roles = {role: at for role, at in roles.items() if plain_role(role) != "duration"}
    return roles, notes


def segment(path: Path, row: Row, roles: Roles) -> Source:
    """Return the part of ``path`` that a row's times give, or raise ``BadRow``."""
    times: dict[str, float] = {}
    for role, column in roles.items():
        if plain_role(role) in (*_SEGMENT_ROLES, "duration") and row.cell(column) != "":
            times[plain_role(role)] = _seconds(row.cell(column), role, path)
    needs_start = "start" in map(plain_role, roles)
    start, end, declared_seconds = bounds(
        times.get("start"), times.get("end"), times.get("duration"), needs_start
    )
    return Source(path, start=start, end=end, declared_seconds=declared_seconds)


def bounds(
    start: float | None, end: float | None, duration: float | None, needs_start: bool
) -> tuple[float, float | None, float | None]:
    """Turn a row's times into a source's ``start``, ``end`` and ``declared_seconds``."""
    if start is None and end is None:
        return 0.0, None, duration
    if start is None and needs_start:
        raise BadRow("its start is empty")
    start = start or 0.0
    if end is None and duration is not None:
        end = start + duration
    if end is not None and end <= start:
        raise BadRow(f"it ends at {end:g} s, which is not after its start at {start:g} s")
    return start, end, None


def seconds_in(cell: object, role: str) -> float:
    """Return the seconds in a cell that counts no samples, or raise ``BadRow``."""
    try:
        number = parse_seconds(cell)
    except ValueError:
        raise BadRow(f"its {plain_role(role)}, {quote(cell)}, is not a time") from None
    if role.endswith("_ms") and not str(cell).endswith("s"):
        return number / 1000
    return number


def _gives_segment(role: str) -> bool:
    return plain_role(role) in _SEGMENT_ROLES


def _seconds(cell: object, role: str, path: Path) -> float:
    number = seconds_in(cell, role)
    if not role.endswith("_sample"):
        return number
    try:
        return number / sample_rate(path)
    except audio.BadAudio as cause:
        raise BadRow(f"{path}: {cause}") from None


def _without_dates(table: Table, roles: Roles) -> Roles:
    """Drop a start or an end that tells on which day a recording was made."""
    return {
        role: at
        for role, at in roles.items()
        if not _gives_segment(role) or not _holds_dates(Column(table, at))
    }


def _holds_dates(column: Column) -> bool:
    return _DATE.match(column.example) is not None and column.share(_DATE.match) == 1


def _with_unit(table: Table, roles: Roles) -> Roles:
    """Notice a start and an end that are not in seconds, by the durations or by their names."""
    if "start" not in roles or "end" not in roles:
        return roles
    lengths = []
    units_per_second = []
    for row in table.rows:
        with suppress(ValueError, KeyError, ZeroDivisionError):
            length = parse_seconds(row.cell(roles["end"])) - parse_seconds(row.cell(roles["start"]))
            lengths.append(length)
            units_per_second.append(length / parse_seconds(row.cell(roles["duration"])))

    rate = statistics.median(units_per_second or [1])
    is_speechbrain = headers.plain(table.label(roles["end"])) == "stop"
    are_too_long = statistics.median(lengths or [0]) >= _TOO_MANY_SECONDS
    if math.isclose(rate, 1000, rel_tol=0.1):
        unit = "_ms"
    elif rate > 1000 or (is_speechbrain and are_too_long and not units_per_second):
        unit = "_sample"
    elif are_too_long and not units_per_second:
        raise _unknown_unit_error(table, roles)
    else:
        return roles
    return {role + unit if role in _SEGMENT_ROLES else role: at for role, at in roles.items()}


def _unknown_unit_error(table: Table, roles: Roles) -> UsageError:
    start = table.label(roles["start"])
    end = table.label(roles["end"])
    return UsageError(
        f"Columns {start} and {end} of {table.name} are too far apart to count seconds. Give "
        f"--columns start_ms={start},end_ms={end} or --columns start_sample={start},"
        f"end_sample={end}."
    )


def _are_cut_already(table: Table, roles: Roles, finder: AudioFinder) -> bool:
    """Tell whether the times are those that clips had in the recordings they were cut from.

    Then each file is listed once, and most are about as long as their segments but end too soon.
    """
    if not any(map(_gives_segment, roles)):
        return False
    names = table.counts(roles["path"])
    if len(names) < names.total():
        return False
    verdicts = []
    for row in spread(table.rows):
        with suppress(BadRow):
            part = segment(finder.locate(str(row.cell(roles["path"]))), row, roles)
            if part.start and part.end:
                verdicts.append(_is_cut(part.path, part.start, part.end))
    return verdicts.count(True) > verdicts.count(False)


def _is_cut(path: Path, start: float, end: float) -> bool:
    length = end - start
    if audio.reaches(path, end) or audio.reaches(path, 1.5 * length + 0.5):
        return False
    return audio.reaches(path, length / 2)
