"""Finding the audio file that a line of a list means."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from halfstep.data import audio
from halfstep.data.audio import EXTENSIONS
from halfstep.data.audio.source import Source
from halfstep.runtime.errors import UsageError

TRANSCRIPT_EXTENSIONS = (".txt", ".lab")

_AUDIO_FOLDERS = ("wavs", "clips", "audio", "wav", "mels", "audios")
_TRIED_EXTENSIONS = ("", *EXTENSIONS, *map(str.upper, EXTENSIONS))
_ARCHIVES = (".tar.gz", ".tgz", ".tar")
_MAX_SEARCH_DEPTH = 4
_MAX_NAME_CHARACTERS = 1000
_PLACEHOLDER = re.compile(r"(\$\w+|\$?\{\w+\}|<\w+>|DUMMY\d*)[/\\]")  # SpeechBrain's and NVIDIA's
_OTHER_MACHINES_DRIVE = re.compile("[A-Za-z]:/")


class AudioFinder:
    """Finds the audio of one list: by its paths, or else anywhere below it by the files' names."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self._searches_by_name = False

    def names_audio(self, cell: str) -> bool:
        """Tell whether a cell has an audio file's extension, or names such a file that exists."""
        name = cell.strip()
        if has_audio_extension(name):
            return True
        if not 0 < len(name) < _MAX_NAME_CHARACTERS or name.lower().endswith(TRANSCRIPT_EXTENSIONS):
            return False
        return is_file(locate(name, self._folders)) or self._by_name(name) is not None

    def settle(self, names: Sequence[str]) -> list[str]:
        """Decide from some of a list's paths how all are found, and say so if that is unusual."""
        if any(is_file(locate(name, self._folders)) for name in names):
            return []
        with_folders = [name for name in names if "/" in name]
        for folder in (*self._folders[0].absolute().parents, Path.cwd()):
            if any(is_file(folder / name) for name in with_folders):
                self._folders = [folder]
                return [f"Its paths start at {folder}."]
        if any(map(self._by_name, names)):
            self._searches_by_name = True
            return [f"Its audio is found by name, in the folders below {self._folders[0]}."]
        for folder in self._folders:
            if folder.name in _AUDIO_FOLDERS:
                refuse_archives(folder)
        return []

    def locate(self, name: str) -> Path:
        """Return an audio file. One that is nowhere gives the plainest path, for the message."""
        found = self._by_name(name) if self._searches_by_name else None
        return found or locate(name, self._folders)

    def locate_other(self, name: str) -> Path:
        """Return a file that is not audio, such as a transcript."""
        return locate(name, self._folders, extensions=[""])

    def _by_name(self, name: str) -> Path | None:
        namesakes = self._files_below.get(name.strip(), [])
        return Path(namesakes[0]) if len(namesakes) == 1 else None

    @functools.cached_property
    def _files_below(self) -> dict[str, list[str]]:
        """The audio files below the list, by their names with and without the extension."""
        files = defaultdict(list)
        root = self._folders[0]
        for parent, subfolders, names in os.walk(root, followlinks=True):
            is_deepest = len(Path(parent).parts) - len(root.parts) >= _MAX_SEARCH_DEPTH
            subfolders[:] = [] if is_deepest else [name for name in subfolders if name[0] != "."]
            for name in filter(has_audio_extension, names):
                path = f"{parent}/{name}"
                files[name].append(path)
                files[name.rpartition(".")[0]].append(path)
        return files


def list_folders(listing: Path) -> list[Path]:
    """Return the folders in which the audio of a list may be."""
    subfolders = [listing.parent / name for name in _AUDIO_FOLDERS]
    return [listing.parent, *(folder for folder in subfolders if folder.is_dir())]


def manifest_folders(manifest: Path) -> list[Path]:
    """Return the folders for a toolkit's manifest, whose paths start at its recipe's root."""
    return [*list_folders(manifest), *manifest.absolute().parents[1:], Path()]


def is_file(path: Path | str) -> bool:
    """Tell whether ``path`` is a file, even if its name is so long that ``Path.is_file`` raises."""
    return os.path.isfile(path)  # noqa: PTH113


def has_audio_extension(name: str) -> bool:
    """Tell whether a name ends as an audio file's does."""
    return name.rstrip().lower().endswith(EXTENSIONS)


def placeholder_in(name: str) -> str | None:
    """Return what stands for a folder at the start of a path, such as ``$data_root``."""
    match = _PLACEHOLDER.match(name)
    return match[1] if match else None


def refuse_archives(folder: Path) -> None:
    """Raise ``UsageError`` if a folder, whose audio was not found, has archives."""
    archives = sorted(path for path in folder.glob("*") if path.name.endswith(_ARCHIVES))
    if archives:
        raise UsageError(
            f"The audio in {folder} is still packed, as in {archives[0].name}. Unpack the archives "
            "where they are."
        )


@functools.lru_cache(maxsize=1)  # a recording's segments follow each other
def sample_rate(path: Path) -> int:
    """Return a file's sample rate, or raise ``BadAudio``."""
    _, rate = audio.read(Source(path, end=0.01), max_seconds=1)
    return rate


def has_channel(path: Path, channel: int) -> bool:
    """Tell whether a file can be read, and has that channel, counted from 0."""
    try:
        audio.read(Source(path, end=0.01, channel=channel), max_seconds=1)
    except audio.BadAudio:
        return False
    return True


def locate(
    name: str, folders: Sequence[Path], extensions: Sequence[str] = _TRIED_EXTENSIONS
) -> Path:
    """Find the file ``name`` in the first of ``folders`` that has it.

    The name may have Windows slashes, lack its extension, start with a placeholder, or differ in
    Unicode form as macOS's do. A file that is nowhere gives the plainest reading, for the message.
    """
    name = name.strip().replace("\\", "/")
    if name.startswith("~/"):
        name = str(Path.home() / name[2:])
    plainest = folders[0] / name
    if is_file(plainest):
        return plainest

    if placeholder_in(name):
        folders = [*folders, *folders[0].absolute().parents]
    spellings = _spellings(name, folders[0])
    paths = [folder / spelling for spelling in spellings for folder in folders]
    stems = [str(path) for path in paths if os.path.isdir(path.parent)]  # noqa: PTH112
    for extension in extensions:
        for stem in stems:
            if is_file(stem + extension):
                return Path(stem + extension)
    return plainest


def _spellings(name: str, list_folder: Path) -> list[str]:
    """Return ``name`` and the other paths that it may mean, the likeliest first."""
    names = [name]
    parts = name.split("/")
    if placeholder_in(name) or _OTHER_MACHINES_DRIVE.match(name):
        names += ["/".join(parts[first:]) for first in range(1, len(parts) - 1)]
        # The bare name could be another speaker's file, unless its folder is this one.
        if parts[-2] in (placeholder_in(name), list_folder.absolute().name):
            names.append(parts[-1])
    forms = [unicodedata.normalize(form, each) for each in names for form in ("NFC", "NFD")]
    return list(dict.fromkeys([name, *forms]))
