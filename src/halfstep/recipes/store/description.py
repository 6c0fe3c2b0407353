"""``model.json``: all of a built-in recipe's model but its weights."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from halfstep.runtime.errors import UsageError, newer_release_error
from halfstep.runtime.system import files

FORMAT = 1
FILE = "model.json"

T = TypeVar("T")


class _UnknownField(TypeError):
    """A stored dataclass has all the fields that it needs, and this one too."""


def file(**fields: Any) -> dict[str, bytes]:
    """Give the file with these fields, as an entry of ``Recipe.files``."""
    return {FILE: files.json_bytes({"format": FORMAT, **fields})}


def read(folder: Path, parse: Callable[[dict[str, Any]], T], name: str = FILE) -> T:
    """Give what ``parse`` makes of the fields in a folder's file. If it fails, that is damaged."""
    path = folder / name
    fields = files.read_json(path)
    files.require_format(path, fields.pop("format", None), FORMAT)
    try:
        return parse(fields)
    except _UnknownField as unknown:
        raise newer_release_error(path, f"the field '{unknown}'") from None
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged ({error!r}). Restore it.") from None


def dataclass_from_json(dataclass_type: Callable[..., T], fields: dict[str, Any]) -> T:
    """Make a dataclass from its JSON, which has lists for its tuples."""
    values = {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }
    signature = inspect.signature(dataclass_type)
    known = {name: value for name, value in values.items() if name in signature.parameters}
    signature.bind(**known)  # one that is missing means damage
    if len(known) < len(values):
        raise _UnknownField(min(values.keys() - known.keys()))
    return dataclass_type(**values)
