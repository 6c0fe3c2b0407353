"""The command that draws runs as a page."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """Write one HTML page about a run, or one that compares several."""
