"""Patterns that name many shards: ``a-{000..127}.tar``, NeMo's ``a__OP_0..127_CL_.tar``, ``*``."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from halfstep.runtime.errors import UsageError

_BRACES = re.compile(r"\{([^{}]*(?:\.\.|,)[^{}]*)\}")
_NEMO_RANGE = re.compile(r"(?:_OP_|[(\[<])(\d+\.\.\d+)(?:_CL_|[)\]>])")
_RANGE = re.compile(r"(\d{1,18})\.\.(\d{1,18})")
_COUNTED = re.compile(r"(.*\D|)(\d{1,9})(-of-(\d{1,7}))(\.\w+)")
_NUMBERED = re.compile(r"(.*\D|)(\d{1,9})((?:\.[a-z]+)+)")
_MAX_NAMES = 1_000_000


class Numbered(NamedTuple):
    """A shard's path, split at its number."""

    before: str
    number: str
    after: str


def is_pattern(text: str) -> bool:
    """Tell whether a path stands for several."""
    return "*" in text or bool(_BRACES.search(text) or _NEMO_RANGE.search(text))


def expand(pattern: str) -> list[str]:
    """Give the paths that a pattern's braces stand for. A ``*`` stays."""
    pieces = _BRACES.split(_NEMO_RANGE.sub(r"{\1}", pattern))
    choices = [_choices(piece) if place % 2 else [piece] for place, piece in enumerate(pieces)]
    _require_few(math.prod(map(len, choices)), pattern)
    return list(dict.fromkeys(map("".join, itertools.product(*choices))))


def matches(pattern: str, name: str) -> bool:
    """Tell whether a relative path fits a glob, in which ``**`` crosses folders."""
    translations = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    expression = ""
    for piece in re.split(r"(\*\*/?|\*|\?|\[[\w.\- ]+\])", pattern.removeprefix("./")):
        is_class = re.fullmatch(r"\[(\w-\w|[\w. ])+-?\]", piece)
        expression += piece if is_class else translations.get(piece, re.escape(piece))
    try:
        return re.fullmatch(expression, name) is not None
    except re.error:  # a class such as [9-0]
        return False


def numbered(name: str) -> Numbered | None:
    """Split a shard's path at its number, if it has one."""
    counted = _COUNTED.fullmatch(name)
    if counted:
        return Numbered(counted[1], counted[2], counted[3] + counted[5])
    plain = _NUMBERED.fullmatch(name)
    return Numbered(*plain.groups()) if plain else None


def series_of(name: str) -> tuple[str, str] | None:
    """Give what a numbered shard's path has in common with the others of its series."""
    parts = numbered(name)
    return (parts.before, parts.after) if parts else None


def joined(names: Sequence[str]) -> str:
    """Make the pattern for some shards of one series."""
    shards = list(filter(None, map(numbered, names)))
    before, _, after = shards[0]
    numbers = [shard.number for shard in shards]
    as_range = f"{numbers[0]}..{numbers[-1]}"
    is_range = int(numbers[-1]) - int(numbers[0]) == len(numbers) - 1
    if is_range and _choices(as_range) == numbers:
        return f"{before}{{{as_range}}}{after}"
    return f"{before}{{{','.join(numbers)}}}{after}"


def gaps(names: Iterable[str]) -> list[str]:
    """Give the shards that a folder lacks: by their ``-of-N``, or between those that it has."""
    numbers_of: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for before, number, after in filter(None, map(numbered, names)):
        numbers_of[before, after].append(number)
    missing = []
    for (before, after), numbers in numbers_of.items():
        present = set(map(int, numbers))
        expected = range(min(present), max(present) + 1)
        count = re.match(r"-of-(\d+)", after)
        if count:
            first = 1 if int(count[1]) in present else 0
            expected = range(first, first + int(count[1]))
        elif len(expected) > 1.5 * len(present):  # such numbers are names, as of speakers
            continue
        width = min(map(len, numbers))
        missing += [f"{before}{n:0{width}}{after}" for n in expected if n not in present]
    return missing


def _choices(content: str) -> list[str]:
    bounds = _RANGE.fullmatch(content)
    if bounds is None:
        return content.split(",")
    first, last = sorted(map(int, bounds.groups()))
    _require_few(last - first, content)
    is_padded = any(len(bound) > 1 and bound[0] == "0" for bound in bounds.groups())
    width = max(map(len, bounds.groups())) if is_padded else 1
    return [f"{number:0{width}}" for number in range(first, last + 1)]


def _require_few(count: int, pattern: str) -> None:
    if count > _MAX_NAMES:
        raise UsageError(f"{pattern} stands for over {_MAX_NAMES:,} shards. Check its numbers.")
