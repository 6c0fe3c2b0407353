"""LibriSpeech: ``SPLIT/SPEAKER/CHAPTER/`` folders of audio, each with a ``.trans.txt``."""

from pathlib import Path

from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts.locate import locate
from halfstep.data.corpus.utterance import Corpus, Utterance, joined, kind_of
from halfstep.data.text.textfile import TranscriptFiles


def lists_in(folder: Path) -> list[Path]:
    """``folder`` may be anything from one chapter up to the one that holds ``LibriSpeech``."""
    for depth in range(5):
        if found := sorted(folder.glob("*/" * depth + "[!.]*.trans.txt")):
            return found
    return []


def read(lists: list[Path], root: Path, encoding: str | None = None) -> Corpus:
    files = TranscriptFiles(lists, root, encoding)
    return joined(_read_chapter(path, root, files) for path in lists)


def _read_chapter(transcripts: Path, root: Path, files: TranscriptFiles) -> Corpus:
    """A split counts as one only if it lies below ``root``: a user who names it means all of it."""
    parts = transcripts.relative_to(root).parts
    split = parts[-4] if len(parts) >= 4 and kind_of(parts[-4]) else None
    corpus = Corpus()
    for line in files.read_lines(transcripts):
        if words := line.split():
            name, audio = words[0], Source(locate(words[0], [transcripts.parent]))
            text = " ".join(words[1:])
            corpus.utterances.append(Utterance(name, audio, text, name.partition("-")[0], split))
    return corpus
