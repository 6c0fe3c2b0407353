"""What every export format is made of."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

from halfstep.recipes.capabilities import Floats, LoadedModel
from halfstep.runtime.system import extras

AUDIO = "AUDIO.wav"
"""Stands for the user's own file in the lines that load an export."""

Output: TypeAlias = str | Floats
"""What a model makes of a clip: a transcript, or numbers that are at most 1 in size."""


@dataclass(frozen=True)
class Usage:
    """The lines that load an export in one program."""

    program: str
    lines: Sequence[str]
    language: str = "python"
    is_pipeline: bool = False
    """Whether transformers' ``pipeline`` needs no more than the folder."""


@dataclass(frozen=True, kw_only=True)
class Consumer:
    """A program that runs an export, and what it should make of a clip."""

    name: str
    run: Callable[[Sequence[Floats]], Sequence[Output]]
    """Loads the export, and gives its output for each clip."""
    reference: Callable[[Floats], Output]
    """Gives halfstep's output for a clip."""
    how_to_install: str | None = None
    """A sentence, if the program is not installed."""
    known_difference: str = ""
    """A sentence on why its output may differ a little although the export is right."""


class Format(ABC):
    """A model on its way into one format. ``formats.py`` lists the subclasses.

    The constructor refuses a model that the format cannot hold.
    """

    capability: ClassVar[type[LoadedModel]]
    """The models that it takes."""
    library: ClassVar[str]
    """What loads it, as the hub names that in a model card."""
    packages: ClassVar[Sequence[str]] = ()
    """Those that writing it needs, each of which is installed by the name of its module."""

    def __init__(self, loaded: Any, source: Path) -> None:
        self.loaded = loaded
        self.source = source
        """The ``MODEL`` that it was loaded from."""

    @property
    def sample_rate(self) -> int:
        """The rate of the clips that its consumers get."""
        return int(self.loaded.sample_rate)

    @abstractmethod
    def write(self, folder: Path) -> None:
        """Write the model into an empty folder."""

    def refer_to(self, folder: Path, destination: Path) -> None:  # noqa: B027
        """Tell the files in ``folder`` that need to know it where it is about to be moved."""

    @abstractmethod
    def usage(self, folder: Path) -> list[Usage]:
        """Give the lines that load the export, once it is written and has moved to ``folder``."""

    @abstractmethod
    def consumers(self, folder: Path) -> list[Consumer]:
        """Give the programs to try the export in ``folder`` with."""

    def notes(self) -> list[str]:
        """Give sentences that a user of the export must know. They are printed, and in the card."""
        return []


def how_to_install(module: str, package: str) -> str | None:
    """Say how to install a Python package, unless it is there."""
    if importlib.util.find_spec(module):
        return None
    return f"Run: {extras.install_command(package)}"


def literal(path: Path) -> str:
    """Spell a path as a Python string."""
    return repr(path.as_posix())
