"""``model.json``: all of a built-in recipe's model but its weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files

FORMAT = 1
FILE = "model.json"

T = TypeVar("T")


def file(**parts: Any) -> dict[str, bytes]:
    """The file, as an entry of ``Recipe.files``."""
    return {FILE: files.json_bytes({"format": FORMAT, **parts})}


def rebuilt(kind: Callable[..., T], saved: dict[str, Any]) -> T:
    """A dataclass from its JSON, which has lists for tuples."""
    return kind(**{k: tuple(v) if isinstance(v, list) else v for k, v in saved.items()})


def read(folder: Path, parse: Callable[[dict[str, Any]], T]) -> T:
    saved = files.read_json(folder / FILE)
    files.require_format(folder / FILE, saved.pop("format", None), FORMAT)
    try:
        return parse(saved)
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{folder / FILE} is damaged ({error!r}). Restore it.") from None
