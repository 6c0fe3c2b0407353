"""Finding the audio file that a line of a list means."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from halfstep.data.audio import EXTENSIONS

_AUDIO_FOLDERS = ("wavs", "clips", "audio", "wav", "mels")


def beside(listing: Path) -> list[Path]:
    """Where the files of a list may be."""
    below = (listing.parent / name for name in _AUDIO_FOLDERS)
    return [listing.parent, *(folder for folder in below if folder.is_dir())]


def above(manifest: Path) -> list[Path]:
    """The same for a toolkit's manifest, whose paths are relative to its recipe's root."""
    return [*beside(manifest), *manifest.absolute().parents[1:], Path()]


def exists(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  # Path.is_file raises on a name that is too long


def locate(name: str, folders: Sequence[Path]) -> Path:
    """The file ``name`` in the first of ``folders`` that has it.

    The name may have Windows slashes, lack its extension, or differ in Unicode form as macOS's
    do. A file that is nowhere gives the plainest reading, for the error message.
    """
    name = name.strip().replace("\\", "/")
    if name.startswith("~/"):
        name = str(Path.home() / name[2:])
    names = [name]
    if re.match("[A-Za-z]:/|DUMMY/", name):  # another machine's drive, or NVIDIA's placeholder
        parts = name.split("/")
        names += ["/".join(parts[at:]) for at in range(1, len(parts) - 1)]
        names += parts[-1:] if parts[-2] in ("DUMMY", folders[0].absolute().name) else []
    forms = [unicodedata.normalize(form, n) for n in names for form in ("NFC", "NFD")]
    for extension in ("", *EXTENSIONS, *map(str.upper, EXTENSIONS)):
        for form in dict.fromkeys([name, *forms]):
            for folder in folders:
                if exists(path := folder / (form + extension)):
                    return path
    return folders[0] / name
