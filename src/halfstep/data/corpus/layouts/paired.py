"""Folders of audio files, each with its transcript in a text file of the same name."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from halfstep.data.audio import EXTENSIONS
from halfstep.data.audio.reading import VIDEO_EXTENSIONS
from halfstep.data.audio.source import Source
from halfstep.data.corpus.reading import Reading
from halfstep.data.corpus.records import Corpus, Utterance
from halfstep.data.text.textfile import TranscriptFiles
from halfstep.runtime.errors import UsageError

MAX_FILES = 20_000_000

NOT_DATA = ("__MACOSX", "lost+found")
"""Folders that an archive or a disk has of its own."""

_TRANSCRIPT_ENDINGS = (".normalized.txt", ".txt", ".lab", ".original.txt")  # the preferred first
_NOT_SPEAKERS = ("wav", "wavs", "audio", "clips", "flac", "data", "recordings")

_TextsByStem = dict[str, list[Path]]


class NoTranscripts(UsageError):
    """A folder holds audio, and no text files of the same names."""


def read(folder: Path, needs_text: bool = True, encoding: str | None = None) -> Corpus:
    """Read all audio below ``folder``. The first folder below it names the speaker.

    A transcript lies beside its audio, or anywhere else if no other has its name.
    """
    corpus = Corpus()
    clips, texts = _find_files(folder, corpus)
    if needs_text and clips and not any(_texts_of_stem(clip, texts) for clip in clips):
        raise NoTranscripts(
            f"{folder} holds audio, but no transcripts. Put a .txt file beside each audio file, or "
            "give a list with the columns 'path' and 'text'. Only the recipes wavernn and "
            "speaker-encoder need none."
        )
    stems_are_unique = len({clip.stem for clip in clips}) == len(clips)
    transcripts = [_find_transcript(clip, texts, stems_are_unique) for clip in clips]
    files = TranscriptFiles([path for path in transcripts if path], folder, encoding)

    for clip, transcript in zip(clips, transcripts, strict=True):
        relative = clip.relative_to(folder)
        name = clip.stem if stems_are_unique else relative.with_suffix("").as_posix()
        try:
            text = _read_transcript(clip, transcript, files) if needs_text else ""
        except UsageError as error:
            corpus.add_problem(name, str(error).rstrip("."))
        else:
            speaker = _libritts_speaker(clip) or _speaker(relative.parts[:-1])
            corpus.utterances.append(Utterance(name, Source(clip), text, speaker))
    layout = "audio beside transcripts" if needs_text else "a folder of audio"
    return corpus.read_as(Reading(source=str(folder), layout=layout))


def _find_files(folder: Path, corpus: Corpus) -> tuple[list[Path], _TextsByStem]:
    """Return the audio files and the text files below ``folder``."""
    clips = []
    texts: _TextsByStem = defaultdict(list)
    for path in _walk(folder, corpus):
        ending = _transcript_ending(path)
        if path.suffix.lower() in EXTENSIONS:
            clips.append(path)
        elif ending:
            texts[path.name[: -len(ending)]].append(path)
    return _without_extracted_videos(clips), texts


def _without_extracted_videos(clips: list[Path]) -> list[Path]:
    """Drop each video whose name an audio file has too, or it would be trained on twice."""
    videos = {clip for clip in clips if clip.suffix.lower() in VIDEO_EXTENSIONS}
    audio_stems = {clip.stem for clip in clips if clip not in videos}
    return [clip for clip in clips if clip not in videos or clip.stem not in audio_stems]


def _walk(folder: Path, corpus: Corpus) -> Iterator[Path]:
    """Yield the files that are not hidden. Unreadable folders become problems of ``corpus``."""

    def note_unreadable(error: OSError) -> None:
        corpus.add_problem(error.filename, f"the folder cannot be read ({error.strerror})")

    file_count = 0
    visited = set()
    for parent, subfolders, names in os.walk(folder, onerror=note_unreadable, followlinks=True):
        file_count += len(names)
        if file_count > MAX_FILES:
            raise UsageError(f"{folder} holds over the limit of {MAX_FILES:,} files. Give a list.")
        real_path = os.path.realpath(parent)
        if real_path in visited:  # links may form a loop
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", *NOT_DATA)))
        for name in sorted(names):
            if not name.startswith("."):
                yield Path(parent, name)


def _libritts_speaker(clip: Path) -> str | None:
    """Return the speaker of ``SPEAKER/CHAPTER/SPEAKER_CHAPTER_...``, from whichever folder."""
    speaker = clip.parent.parent.name
    is_libritts = speaker.isdecimal() and clip.name.startswith(f"{speaker}_{clip.parent.name}_")
    return speaker if is_libritts else None


def _speaker(folder_names: Sequence[str]) -> str | None:
    """Return the first name that is not generic, as ``wav48_trimmed`` is."""
    for name in folder_names:
        if name.lower().partition("_")[0].rstrip("0123456789") not in _NOT_SPEAKERS:
            return name
    return None


def _transcript_ending(path: Path) -> str:
    name = path.name.lower()
    return next((ending for ending in _TRANSCRIPT_ENDINGS if name.endswith(ending)), "")


def _texts_of_stem(clip: Path, texts: _TextsByStem) -> list[Path]:
    without_microphone = clip.stem.removesuffix("_mic1").removesuffix("_mic2")  # as in VCTK
    return texts.get(clip.stem) or texts.get(without_microphone, [])


def _find_transcript(clip: Path, texts: _TextsByStem, stems_are_unique: bool) -> Path | None:
    namesakes = _texts_of_stem(clip, texts) or texts.get(clip.name, [])
    candidates = [path for path in namesakes if path.parent == clip.parent]
    if not candidates and stems_are_unique and len({path.parent for path in namesakes}) == 1:
        candidates = namesakes
    if not candidates:
        return None
    return min(candidates, key=lambda path: _TRANSCRIPT_ENDINGS.index(_transcript_ending(path)))


def _read_transcript(clip: Path, path: Path | None, files: TranscriptFiles) -> str:
    if path is None:
        raise UsageError(f"{clip} has no transcript {clip.stem}.txt")
    text = files.read_transcript(path)
    is_timit = any(clip.with_suffix(ending).exists() for ending in (".PHN", ".phn"))
    if is_timit:
        return re.sub(r"^\d+ \d+ ", "", text)  # its first and last sample
    return text
