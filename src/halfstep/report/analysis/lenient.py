"""Reads values out of files that may be damaged or edited by hand, without ever failing.

A run that has gone wrong is the one whose report is wanted most.
"""

import math
from pathlib import Path
from typing import Any

from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files

_LARGEST_FLOAT = 1e308
"""JSON's integers have no limit, and ``float`` refuses those that are much larger than this."""


def read_json(path: Path) -> dict[str, Any]:
    """Return the file's JSON object, or an empty one if the file is missing or damaged."""
    try:
        return files.read_json(path)
    except UsageError:
        return {}


def as_number(value: object) -> float:
    """Return the value as a float, or NaN if it is null or anything else but a finite number."""
    if isinstance(value, int | float) and abs(value) < _LARGEST_FLOAT:
        return float(value)
    return math.nan


def as_dict(value: object) -> dict[str, Any]:
    """Return the value if it is a JSON object, or else an empty one."""
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    """Return the value if it is a JSON array, or else an empty one."""
    return value if isinstance(value, list) else []
