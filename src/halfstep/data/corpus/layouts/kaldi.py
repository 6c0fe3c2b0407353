"""Kaldi's data folders: ``wav.scp`` and ``text``, with ``segments`` and ``utt2spk`` if present."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts import columns, pipes
from halfstep.data.corpus.layouts.locate import above, locate
from halfstep.data.corpus.utterance import Corpus, Problem, Utterance
from halfstep.data.text.encodings import UNDECODABLE
from halfstep.data.text.textfile import read_lines
from halfstep.runtime.errors import UsageError

RECORDINGS = "wav.scp"
FILES = (RECORDINGS, "text", "segments", "utt2spk")


def read(folder: Path, needs_text: bool = True, encoding: str | None = None) -> Corpus:
    if needs_text and not (folder / "text").is_file():
        raise UsageError(f"{folder} has a {RECORDINGS}, but no file 'text' with the transcripts.")
    corpus, folders = Corpus(), above(folder / RECORDINGS)
    recordings, texts, segments, speakers = (
        _by_key(folder / name, corpus, encoding) for name in FILES
    )
    sources = {
        key: pipes.source(entry[:-1].strip(), folders)
        if entry.endswith("|")
        else Source(locate(entry, folders))
        for key, entry in recordings.items()
    }
    listing = "segments" if segments else RECORDINGS
    for key in segments or recordings:
        audio = _segment(segments[key], sources) if segments else sources[key]
        if needs_text and key not in texts:
            corpus.take(f"it has no line in {folder / 'text'}", key)
        elif UNDECODABLE in texts.get(key, ""):
            corpus.take("its text has bytes that are not text in UTF-8", key)
        elif isinstance(audio, str):
            corpus.take(f"its line in {folder / listing} {audio}", key)
        else:
            corpus.utterances.append(Utterance(key, audio, texts.get(key, ""), speakers.get(key)))
    unlisted = (key for key in texts if key not in (segments or recordings))
    corpus.problems += [Problem(key, f"it has no line in {folder / listing}") for key in unlisted]
    return corpus


def _by_key(path: Path, corpus: Corpus, encoding: str | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for number, line in enumerate(read_lines(path, encoding) if path.is_file() else (), 1):
        if words := line.split(maxsplit=1):
            rest = "".join(words[1:]).strip()
            if found.setdefault(words[0], rest) != rest:
                corpus.take(
                    f"'{words[0]}' has an earlier line, which counts", f"{path} line {number}"
                )
    return found


def _segment(line: str, sources: Mapping[str, Source]) -> Source | str:
    try:
        recording, begins, ends, *channel = line.split()
        start, end = columns.seconds(begins), None if float(ends) == -1 else columns.seconds(ends)
        chosen = abs(int(channel[0])) if channel else None
    except ValueError:
        return f"is not 'recording start end': '{line[:60]}'"
    if recording not in sources:
        return f"names the recording '{recording}', which {RECORDINGS} lacks"
    if end is not None and end <= start:
        return f"ends at {end:g} s, which is not after its start at {start:g} s"
    part = dataclasses.replace(sources[recording], start=start, end=end)
    return part if chosen is None else dataclasses.replace(part, channel=chosen)
