"""Finding the audio file that a line of a list means."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from halfstep.data.audio import EXTENSIONS

_AUDIO_FOLDERS = ("wavs", "clips", "audio", "wav", "mels")
_TRIED_EXTENSIONS = ("", *EXTENSIONS, *map(str.upper, EXTENSIONS))
_FOREIGN_ROOT = re.compile("[A-Za-z]:/|DUMMY/")  # another machine's drive, or NVIDIA's placeholder


def list_folders(listing: Path) -> list[Path]:
    """Return the folders in which the audio of a list may be."""
    subfolders = [listing.parent / name for name in _AUDIO_FOLDERS]
    return [listing.parent, *(folder for folder in subfolders if folder.is_dir())]


def manifest_folders(manifest: Path) -> list[Path]:
    """Return the folders for a toolkit's manifest, whose paths start at its recipe's root."""
    return [*list_folders(manifest), *manifest.absolute().parents[1:], Path()]


def is_file(path: Path) -> bool:
    """Tell whether ``path`` is a file, even if its name is so long that ``Path.is_file`` raises."""
    return os.path.isfile(path)  # noqa: PTH113


def locate(name: str, folders: Sequence[Path]) -> Path:
    """Find the file ``name`` in the first of ``folders`` that has it.

    The name may have Windows slashes, lack its extension, or differ in Unicode form as macOS's
    do. A file that is nowhere gives the plainest reading, for the error message.
    """
    name = name.strip().replace("\\", "/")
    if name.startswith("~/"):
        name = str(Path.home() / name[2:])
    spellings = _spellings(name, folders[0])
    for extension in _TRIED_EXTENSIONS:
        for spelling in spellings:
            for folder in folders:
                path = folder / (spelling + extension)
                if is_file(path):
                    return path
    return folders[0] / name


def _spellings(name: str, list_folder: Path) -> list[str]:
    """Return ``name`` and the other paths that it may mean, the likeliest first."""
    names = [name]
    if _FOREIGN_ROOT.match(name):
        parts = name.split("/")
        names += ["/".join(parts[first:]) for first in range(1, len(parts) - 1)]
        # The bare name could be another speaker's file, unless its folder is this one.
        if parts[-2] in ("DUMMY", list_folder.absolute().name):
            names.append(parts[-1])
    forms = [unicodedata.normalize(form, each) for each in names for form in ("NFC", "NFD")]
    return list(dict.fromkeys([name, *forms]))
