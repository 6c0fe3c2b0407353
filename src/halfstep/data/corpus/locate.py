"""Finding the audio file that a line of a list means."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from halfstep.data import audio
from halfstep.data.audio import EXTENSIONS, members
from halfstep.data.audio.source import Source
from halfstep.data.corpus import listings
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import remote

TRANSCRIPT_EXTENSIONS = (".txt", ".lab")

_AUDIO_FOLDERS = ("wavs", "clips", "audio", "wav", "mels", "audios")
_TRIED_EXTENSIONS = ("", *EXTENSIONS, *map(str.upper, EXTENSIONS))
_ARCHIVES = (".tar.gz", ".tgz", ".tar")
_MAX_SEARCH_DEPTH = 4
_MAX_NAME_CHARACTERS = 1000
_PLACEHOLDER = re.compile(r"(\$\w+|\$?\{\w+\}|<\w+>|DUMMY\d*)[/\\]")  # SpeechBrain's and NVIDIA's
_OTHER_MACHINES_DRIVE = re.compile("[A-Za-z]:/")


class StillPacked(UsageError):
    """A corpus's audio is in archives that its lists do not point into."""


class AudioFinder:
    """Finds the audio of one list: by its paths, or else anywhere below it by the files' names."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self._searches_by_name = False
        self.found_none = False
        """Whether none of the paths that were given to ``settle`` leads to a file."""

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
        self.found_none = True
        return []

    def locate(self, name: str) -> Path:
        """Return an audio file. One that is nowhere gives the plainest path, for the message."""
        found = self._by_name(name) if self._searches_by_name else None
        return found or locate(name, self._folders)

    def locate_all(self, names: Iterable[str]) -> list[str]:
        """Return the audio file of each of many names. A missing one is put where the others are.

        That is where it would be restored to, so that an index of these paths stays true.
        """
        folders = [_as_prefix(folder) for folder in self._folders]
        known = listings.current()
        example = ("", folders[0])
        paths = []
        for name in names:
            if members.is_elsewhere(name):
                paths.append(name)
                continue
            plainest = name if name[:1] == "/" else folders[0] + name
            if not self._searches_by_name and known.is_listed(plainest):
                paths.append(plainest)
                example = ("", folders[0])
                continue
            path = self._by_name(name) if self._searches_by_name else None
            found = str(path) if path else _find(name, folders, _TRIED_EXTENSIONS, known)
            if found is None:
                found = _by_analogy(name, *example)
            elif found != name or not folders[0]:  # an absolute path shows no folder
                example = (name, found)
            paths.append(found)
        return paths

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
    """Tell whether ``path`` is a file, even if its name is so long that ``Path.is_file`` raises.

    Audio in a shard or on a server is taken to be there.
    """
    text = path.as_posix() if isinstance(path, Path) else path
    if members.is_elsewhere(text):
        return members.MARK in text or has_audio_extension(text.partition("?")[0])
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
        raise StillPacked(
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
    found = _find(name, [_as_prefix(folder) for folder in folders], extensions, listings.current())
    return Path(found) if found else folders[0] / _with_slashes(name)


def _find(
    name: str, folders: Sequence[str], extensions: Sequence[str], known: listings.Listings
) -> str | None:
    """Do the work of ``locate`` on strings, which are many times faster than paths."""
    if members.is_elsewhere(name):
        return name
    name = _with_slashes(name)
    plainest = _joined(folders[0], name)
    if remote.is_url(plainest):
        return plainest if has_audio_extension(plainest) else None
    if known.is_file(plainest):
        return plainest

    if placeholder_in(name):
        folders = [*folders, *map(_as_prefix, Path(folders[0]).absolute().parents)]
    spellings = _spellings(name, folders[0])
    paths = dict.fromkeys(_joined(folder, each) for each in spellings for folder in folders)
    stems = list(filter(known.may_have, paths))
    for extension in extensions if stems else ():
        for stem in stems:
            if known.is_file(stem + extension):
                return stem + extension
    return None


def _by_analogy(name: str, other_name: str, other_path: str) -> str:
    """Return where a file would be if it lay as another one does."""
    name = _with_slashes(name)
    other_name = _with_slashes(other_name)
    stem, dot, extension = other_path.rpartition(".")
    if other_name and stem.endswith(other_name):
        ending = "" if has_audio_extension(name) else dot + extension
        return _joined(stem.removesuffix(other_name), name) + ending
    if other_path.endswith(other_name):
        return _joined(other_path.removesuffix(other_name), name)
    return _joined(other_path.rpartition("/")[0] + "/", name)


def _with_slashes(name: str) -> str:
    """Return a list's path as this machine spells it, but with forward slashes."""
    name = name.strip().replace("\\", "/")
    return (Path.home() / name[2:]).as_posix() if name.startswith("~/") else name


def _as_prefix(folder: Path) -> str:
    """Return what stands before the name of a file in ``folder``."""
    return "" if folder == Path() else folder.as_posix().removesuffix("/") + "/"


def _joined(prefix: str, name: str) -> str:
    is_absolute = name.startswith("/") or (name[1:2] == ":" and Path(name).is_absolute())
    return name if is_absolute else prefix + name


def _spellings(name: str, list_folder: str) -> list[str]:
    """Return ``name`` and the other paths that it may mean, the likeliest first."""
    names = [name]
    parts = name.split("/")
    if placeholder_in(name) or _OTHER_MACHINES_DRIVE.match(name):
        names += ["/".join(parts[first:]) for first in range(1, len(parts) - 1)]
        # The bare name could be another speaker's file, unless its folder is this one.
        if parts[-2] in (placeholder_in(name), Path(list_folder).absolute().name):
            names.append(parts[-1])
    elif name.isascii():
        return names
    forms = [unicodedata.normalize(form, each) for each in names for form in ("NFC", "NFD")]
    return list(dict.fromkeys([name, *forms]))
