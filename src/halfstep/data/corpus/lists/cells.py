"""Taking a cell as what its column needs. Anything else raises ``BadRow``, and is never text."""

import datetime
import itertools
import math
import re
import unicodedata
from typing import Any, TypeGuard

from halfstep.data.corpus.reading import quote
from halfstep.data.corpus.records import BadRow
from halfstep.data.text.encodings import UNDECODABLE

# They stay in a list that is saved as CSV. #NAME? is what becomes of a text that starts with -.
_SPREADSHEET_ERRORS = frozenset(
    ("#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!")
)
# What a script leaves in a CSV file for a missing value, a list, a dict or bytes.
_PYTHON_VALUE = re.compile(r"nan|NaN|<NA>|\[['\"].*['\"]\]|\{['\"].*\}|b'.*'", re.DOTALL)
_NO_TEXT = re.compile(f"[{UNDECODABLE}\ud800-\udfff]")


def transcript(cell: object, audio_name: str) -> str:
    """Return a cell that is a string of decodable text."""
    text = _string(cell, f"the text of {audio_name}")
    if _PYTHON_VALUE.fullmatch(text):
        raise BadRow(f"the text of {audio_name} is Python's spelling of a value, {quote(text)}")
    if UNDECODABLE in text:
        raise BadRow(f"the text of {audio_name} has bytes that are not text in its encoding")
    return text


def are_plain(column: list[Any]) -> TypeGuard[list[str]]:
    """Tell whether ``transcript`` would return each cell as it is, and so ``label`` of a name."""
    if set(map(type, column)) != {str} or not _SPREADSHEET_ERRORS.isdisjoint(column):
        return False
    if any(map(_PYTHON_VALUE.fullmatch, column)):
        return False
    not_ascii = itertools.filterfalse(str.isascii, column)
    return not any(map(_NO_TEXT.search, not_ascii))


def label(cell: object, role: str) -> str:
    """Return a name, which may be a whole number. NaN, as pandas writes for nothing, is empty."""
    if isinstance(cell, float) and math.isnan(cell):
        return ""
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    if isinstance(cell, int) and not isinstance(cell, bool):
        return str(cell)
    text = _string(cell, f"its {role}")
    return unicodedata.normalize("NFC", text) if role == "speaker" else text


def _string(cell: object, what: str) -> str:
    if not isinstance(cell, str):
        raise BadRow(f"{what} is {_describe(cell)}, not a string")
    if cell in _SPREADSHEET_ERRORS:
        raise BadRow(f"{what} is a spreadsheet's error, {cell}")
    return cell.encode(errors="replace").decode()  # JSON can hold lone surrogates


def _describe(cell: object) -> str:
    if isinstance(cell, float) and math.isnan(cell):
        return "NaN"
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
        return f"a date or a time ({cell})"
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, int | float):
        return f"the number {quote(cell)}"
    return "a list" if isinstance(cell, list) else "an object"
