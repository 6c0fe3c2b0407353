"""Looking a private name up, and saying what is lost if this PyTorch lacks it."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any

import torch

from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import warn


@functools.cache
def find(path: str) -> Any:
    """Return what ``"module:attribute.attribute"`` names, or ``None`` if this PyTorch lacks it."""
    module_name, _, attributes = path.partition(":")
    try:
        value: Any = importlib.import_module(module_name)
    except ImportError:
        return None
    for attribute in attributes.split("."):
        value = getattr(value, attribute, None)
        if value is None:
            return None
    return value


@dataclass(frozen=True)
class Feature:
    """Something that halfstep can do only with certain private names."""

    description: str
    """It completes "Going on without ..."."""
    paths: tuple[str, ...]

    def is_available(self) -> bool:
        """Return whether this PyTorch has all of the names."""
        return _first_missing(self) is None

    def check(self) -> bool:
        """Return whether it is available. If not, say so, once in a process."""
        missing = _first_missing(self)
        if missing is not None:
            say_going_on_without(self.description, missing)
        return missing is None

    def require(self, remedy: str) -> None:
        """Raise a ``UsageError`` if it is not available. For a feature that the user asked for."""
        missing = _first_missing(self)
        if missing is not None:
            raise UsageError(
                f"halfstep needs {missing} for {self.description}, and PyTorch "
                f"{torch.__version__} lacks it. {remedy}, or install another version of PyTorch."
            )


@functools.cache
def _first_missing(feature: Feature) -> str | None:
    for path in feature.paths:
        if find(path) is None:
            return path.replace(":", ".")
    return None


@functools.cache
def say_going_on_without(description: str, missing: str) -> None:
    warn(f"Going on without {description}: PyTorch {torch.__version__} lacks {missing}.")
