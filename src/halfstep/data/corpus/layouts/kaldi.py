"""Kaldi's data folders: ``wav.scp`` and ``text``, with ``segments`` and ``utt2spk`` if present."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts import pipes
from halfstep.data.corpus.lists.times import parse_seconds
from halfstep.data.corpus.locate import locate, manifest_folders
from halfstep.data.corpus.reading import Reading
from halfstep.data.corpus.records import Corpus, Utterance
from halfstep.data.text.encodings import UNDECODABLE
from halfstep.data.text.textfile import read_lines
from halfstep.runtime.errors import UsageError

RECORDINGS = "wav.scp"
FILES = (RECORDINGS, "text", "segments", "utt2spk")

_ARCHIVE_ENTRY = re.compile(r"\.ark:\d+$")


def is_data_folder(folder: Path) -> bool:
    """Tell whether ``folder`` has a ``wav.scp``."""
    return (folder / RECORDINGS).is_file()


def read(folder: Path, needs_text: bool = True, encoding: str | None = None) -> Corpus:
    """Read a data folder. Its utterances are its segments, or else its recordings."""
    text_file = folder / "text"
    if needs_text and not text_file.is_file():
        raise UsageError(f"{folder} has a {RECORDINGS}, but no file 'text' with the transcripts.")
    corpus = Corpus()
    recordings = _read_table(folder / RECORDINGS, corpus, encoding)
    texts = _read_table(text_file, corpus, encoding)
    segments = _read_table(folder / "segments", corpus, encoding)
    speakers = _read_table(folder / "utt2spk", corpus, encoding)
    languages = _read_table(folder / "utt2lang", corpus, encoding)
    audio_folders = manifest_folders(folder / RECORDINGS)
    packed = next(filter(_ARCHIVE_ENTRY.search, recordings.values()), None)
    if packed:
        raise UsageError(
            f"{folder / RECORDINGS} points into archives ({packed}), and archives with offsets are "
            "not read. Give the folder that names the audio files: in ESPnet, the one under data/."
        )
    sources = {key: _recording(entry, audio_folders) for key, entry in recordings.items()}

    listed = segments or recordings
    list_file = folder / ("segments" if segments else RECORDINGS)
    for key in listed:
        audio = _segment(segments[key], sources) if segments else sources[key]
        text = texts.get(key, "")
        if needs_text and key not in texts:
            corpus.add_problem(key, f"it has no line in {text_file}")
        elif UNDECODABLE in text:
            corpus.add_problem(key, "its text has bytes that are not text in its encoding")
        elif isinstance(audio, str):
            corpus.add_problem(key, f"its line in {list_file} {audio}")
        else:
            utterance = Utterance(key, audio, text, speakers.get(key), language=languages.get(key))
            corpus.append(utterance)
    for key in texts:
        if key not in listed:
            corpus.add_problem(key, f"it has no line in {list_file}")
    return corpus.read_as(Reading(source=str(folder), layout="a Kaldi folder"))


def _read_table(path: Path, corpus: Corpus, encoding: str | None) -> dict[str, str]:
    """Read ``key value`` lines, if the file exists. Conflicts become problems of ``corpus``."""
    if not path.is_file():
        return {}
    table: dict[str, str] = {}
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line.strip():
            continue
        key, *rest = line.split(maxsplit=1)
        value = "".join(rest).strip()
        if key not in table:
            table[key] = value
        elif table[key] != value:
            cause = f"'{key}' has an earlier line, which counts"
            corpus.add_problem(f"{path} line {number}", cause)
    return table


def _recording(entry: str, folders: Sequence[Path]) -> Source:
    if entry.endswith("|"):
        return pipes.source(entry[:-1].strip(), folders)
    return Source(locate(entry, folders))


def _segment(line: str, sources: Mapping[str, Source]) -> Source | str:
    """Parse ``recording start end [channel]``, or say what is wrong. An end of -1 is open."""
    try:
        recording, start_field, end_field, *more_fields = line.split()
        start = parse_seconds(start_field)
        end = None if float(end_field) == -1 else parse_seconds(end_field)
        channel = int(more_fields[0]) if more_fields else None
    except ValueError:
        return f"is not 'recording start end': '{line[:60]}'"
    if channel is not None and channel < 0:
        return f"names the channel {channel}, and channels count from 0"
    if recording not in sources:
        return f"names the recording '{recording}', which {RECORDINGS} lacks"
    if end is not None and end <= start:
        return f"ends at {end:g} s, which is not after its start at {start:g} s"
    segment = dataclasses.replace(sources[recording], start=start, end=end)
    return segment if channel is None else dataclasses.replace(segment, channel=channel)
