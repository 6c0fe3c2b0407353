"""Folders of audio files, each with its transcript in a text file of the same name."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from halfstep.data.audio import EXTENSIONS
from halfstep.data.audio.source import Source
from halfstep.data.corpus.utterance import Corpus, Problem, Utterance
from halfstep.data.text.encodings import UNDECODABLE
from halfstep.data.text.textfile import TranscriptFiles
from halfstep.runtime.errors import UsageError

MAX_FILES = 20_000_000
MAX_TRANSCRIPT_BYTES = 1 << 20

NOT_DATA = ("__MACOSX", "lost+found")
"""Folders that an archive or a disk has of its own."""

_ENDINGS = (".normalized.txt", ".txt", ".lab", ".original.txt")
_NOT_SPEAKERS = ("wav", "wavs", "audio", "clips", "flac", "data", "recordings")


def _files(folder: Path, problems: list[Problem]) -> Iterator[Path]:
    def closed(error: OSError) -> None:
        problems.append(Problem(error.filename, f"the folder cannot be read ({error.strerror})"))

    count, seen = 0, set()
    for parent, folders, names in os.walk(folder, onerror=closed, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in seen  # links may form a loop
        seen.add(real)
        folders[:] = sorted(n for n in folders if is_new and not n.startswith((".", *NOT_DATA)))
        if (count := count + len(names)) > MAX_FILES:
            raise UsageError(f"{folder} holds over the limit of {MAX_FILES:,} files. Give a list.")
        yield from (Path(parent, n) for n in sorted(names) if is_new and not n.startswith("."))


def read(folder: Path, needs_text: bool = True, encoding: str | None = None) -> Corpus:
    """A transcript lies beside its audio, or anywhere else if no other has its name."""
    corpus, sounds, texts = Corpus(), [], defaultdict[str, list[Path]](list)
    for path in _files(folder, corpus.problems):
        if path.suffix.lower() in EXTENSIONS:
            sounds.append(path)
        elif needs_text and (ending := _ending(path)):
            texts[path.name[: -len(ending)]].append(path)
    stems = [path.stem for path in sounds]
    if needs_text and sounds and not any(_stem(stem, texts) for stem in stems):
        raise UsageError(
            f"{folder} holds audio, but no transcripts. Put a .txt file beside each audio file, or "
            "give a list with the columns 'path' and 'text'. Only the recipes wavernn and "
            "speaker-encoder need none."
        )
    are_unique = len(set(stems)) == len(stems)
    candidates = [path for stem in stems for path in _stem(stem, texts)]
    candidates += [path for sound in sounds for path in texts.get(sound.name, [])]
    files = TranscriptFiles(candidates, folder, encoding)
    for path in sounds:
        relative = path.relative_to(folder)
        name = path.stem if are_unique else relative.with_suffix("").as_posix()
        named = (part for part in relative.parts[:-1] if not _is_generic(part))
        try:
            text = _transcript(path, texts, are_unique, files) if needs_text else ""
        except UsageError as error:
            corpus.take(str(error).rstrip("."), name)
        else:
            corpus.utterances.append(Utterance(name, Source(path), text, next(named, None)))
    return corpus


def _is_generic(folder: str) -> bool:
    return folder.lower().partition("_")[0].rstrip("0123456789") in _NOT_SPEAKERS


def _ending(path: Path) -> str | None:
    return next((ending for ending in _ENDINGS if path.name.lower().endswith(ending)), None)


def _stem(stem: str, texts: dict[str, list[Path]]) -> list[Path]:
    return texts.get(stem) or texts.get(stem.removesuffix("_mic1").removesuffix("_mic2"), [])


def _transcript(
    sound: Path, texts: dict[str, list[Path]], are_unique: bool, files: TranscriptFiles
) -> str:
    named = _stem(sound.stem, texts) or texts.get(sound.name, [])
    found = [path for path in named if path.parent == sound.parent]
    if not found and are_unique and len({path.parent for path in named}) == 1:
        found = named
    if not found:
        raise UsageError(f"{sound} has no transcript {sound.stem}.txt")
    path = min(found, key=lambda path: _ENDINGS.index(_ending(path) or ""))
    if path.is_file() and path.stat().st_size > MAX_TRANSCRIPT_BYTES:
        raise UsageError(f"{path} is over the limit of 1 MiB for a transcript")
    if UNDECODABLE in (text := " ".join(filter(None, map(str.strip, files.read_lines(path))))):
        raise UsageError(f"{path} has bytes that are not text in UTF-8")
    is_timit = any(sound.with_suffix(ending).exists() for ending in (".PHN", ".phn"))
    return re.sub(r"^\d+ \d+ ", "", text) if is_timit else text  # its first and last sample
