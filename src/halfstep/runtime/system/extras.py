"""Importing a package that only some recipes need."""

import importlib
import importlib.metadata
import shlex
import shutil
import sys
from typing import Any

from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import shell


def install_command(packages: str) -> str:
    """Return the command that installs ``packages`` beside halfstep.

    It names this Python, since a plain ``pip`` may be another one's.
    """
    # Before Python 3.12, asking the import system for pip breaks setuptools, and so torch.compile.
    if any(importlib.metadata.distributions(name="pip")):
        installer = [sys.executable, "-m", "pip", "install"]
    elif shutil.which("uv"):  # whose environments have no pip
        installer = ["uv", "pip", "install", "--python", sys.executable]
    else:
        installer = ["pip", "--python", sys.executable, "install"]
    return shell.command(*installer, *shlex.split(packages))


def require(module: str, purpose: str, packages: str) -> Any:
    """Import the module, or raise an error that gives the command that installs ``packages``."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        remedy = install_command(packages)
        raise UsageError(f"{purpose} needs {error.name}. Run: {remedy}") from None
