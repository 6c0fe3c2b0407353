"""Finding the audio file that a line of a list means."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from halfstep.data.audio import EXTENSIONS


def locate(name: str, folders: Sequence[Path]) -> Path:
    """The file ``name`` in the first of ``folders`` that has it.

    The name may have Windows slashes, lack its extension, or differ in Unicode form as macOS's
    do. A file that is nowhere gives the plainest reading, for the error message.
    """
    name = name.strip().replace("\\", "/")
    if name.startswith("~/"):
        name = str(Path.home() / name[2:])
    forms = dict.fromkeys([name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))])
    for extension in ("", *EXTENSIONS, *map(str.upper, EXTENSIONS)):
        for folder in folders:
            for form in forms:
                # os.path, because Path.is_file raises on a name that is too long to be one.
                if os.path.isfile(path := folder / (form + extension)):  # noqa: PTH113
                    return path
    return folders[0] / name
