"""Shell completion."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Completion:
    """Print a script that completes commands and flags in a shell."""
