"""ICU, which is loaded only when a text needs it."""

from typing import Any

from halfstep.runtime.system import extras


def icu(module: str) -> Any:
    """Import a module of icu4py, or say how to install that."""
    return extras.require(f"icu4py.{module}", "This text", "icu4py")
