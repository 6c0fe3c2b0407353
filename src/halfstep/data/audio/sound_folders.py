"""Folders of sounds to augment with, of which only what is drawn is ever read."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from halfstep.data.audio.reading import EXTENSIONS
from halfstep.data.audio.source import BadAudio
from halfstep.data.walking import files_below
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say, warn

_MOST_CHECKED = 100
"""So many files are read at the start. Any other that is unusable is skipped when drawn."""
_HASHED_BYTES = 1 << 14
_MOST_NAMED = 3


class SoundFolders(ABC):
    """The usable audio files under some folders, in an order that no file system decides."""

    flag: ClassVar[str]
    kind: ClassVar[str]
    """What one file should be, as messages say it."""

    def __init__(self, folders: Sequence[Path]) -> None:
        found = [file for folder in folders for file in self._files_in(folder)]
        digest = hashlib.sha256()
        causes = {}
        checked = set(np.linspace(0, len(found) - 1, _MOST_CHECKED).round().astype(int).tolist())
        self.paths: list[Path] = []
        self.sizes: list[int] = []
        for number, (path, name) in enumerate(found):
            try:
                size = path.stat().st_size
                if number in checked:
                    self.check(path)
                    digest.update(_excerpts_of(path, size))
            except (BadAudio, OSError) as cause:
                causes[path] = getattr(cause, "strerror", cause)
                continue
            digest.update(os.fsencode(f"{name}\0{size}\0"))
            self.paths.append(path)
            self.sizes.append(size)
        self.digest = digest.hexdigest()

        examples = "; ".join(f"{path}: {causes[path]}" for path in list(causes)[:_MOST_NAMED])
        if len(causes) >= len(checked):
            raise UsageError(f"{self.flag} has no usable {self.kind}. {examples}.")
        if len(found) > len(checked) and 2 * len(causes) > len(checked):
            raise UsageError(
                f"Most files of {self.flag} are no usable {self.kind}. {examples}. Give a folder "
                "that has only those."
            )
        if causes:
            warn(f"{self.flag} leaves out {len(causes):,} file(s), such as {examples}.")
        say(f"{self.flag} has {len(self.paths):,} {self.kind}(s).")

    @abstractmethod
    def check(self, path: Path) -> None:
        """Raise ``BadAudio`` if the file is of no use."""

    @abstractmethod
    def is_other_kind(self, name: Path) -> bool:
        """Tell by a file's path in its folder that it is for the other flag.

        RIRS_NOISES has noises and impulse responses in one tree.
        """

    def _files_in(self, folder: Path) -> list[tuple[Path, Path]]:
        """Give each audio file with its path in the folder, which may itself be one file."""
        if folder.is_file():
            return [(folder.absolute(), Path(folder.name))]
        paths = [path for path in files_below(folder) if path.name.lower().endswith(EXTENSIONS)]
        names = sorted(path.relative_to(folder) for path in paths)
        if not names:
            raise UsageError(f"{self.flag} {folder} holds no audio file. Give a folder with some.")
        own = [name for name in names if not self.is_other_kind(name)] or names
        if len(own) < len(names):
            other = next(filter(self.is_other_kind, names))
            say(
                f"{self.flag} skips {len(names) - len(own):,} file(s) whose names say that they "
                f"are no {self.kind}, such as {other}. To use them, give their own folder."
            )
        return [(folder.absolute() / name, name) for name in own]


def _excerpts_of(path: Path, size: int) -> bytes:
    """Read a file's start and some of its middle."""
    with path.open("rb") as file:
        start = file.read(_HASHED_BYTES)
        file.seek(size // 2)
        return start + file.read(_HASHED_BYTES)
