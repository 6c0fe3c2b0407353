"""Importing a package that only some recipes need."""

import importlib
from typing import Any

from halfstep.runtime.errors import UsageError


def require(module: str, purpose: str, packages: str) -> Any:
    """The module, or an error that gives the command that installs ``packages``."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(f"{purpose} needs {error.name}. Run: pip install {packages}") from None
