"""LibriSpeech: ``SPLIT/SPEAKER/CHAPTER/`` folders of audio, each with a ``.trans.txt``."""

from collections.abc import Sequence
from pathlib import Path

from halfstep.data.audio.source import Source
from halfstep.data.corpus.locate import locate
from halfstep.data.corpus.reading import Reading
from halfstep.data.corpus.records import Corpus, Utterance
from halfstep.data.corpus.split_names import split_kind
from halfstep.data.text.textfile import TranscriptFiles


def lists_in(folder: Path) -> list[Path]:
    """Find the transcript files, from one chapter's folder up to the one above ``LibriSpeech``."""
    for depth in range(5):
        lists = sorted(folder.glob("*/" * depth + "[!.]*.trans.txt"))
        if lists:
            return lists
    return []


def read(lists: Sequence[Path], root: Path, encoding: str | None = None) -> Corpus:
    """Read the chapters' transcript files, which lie below ``root``."""
    files = TranscriptFiles(lists, root, encoding)
    corpus = Corpus()
    for path in lists:
        split = _split_of(path, root)
        for line in files.read_lines(path):
            if not line.strip():
                continue
            name, *words = line.split()
            audio = Source(locate(name, [path.parent]))
            speaker = name.partition("-")[0]
            corpus.append(Utterance(name, audio, " ".join(words), speaker, split))
    return corpus.read_as(Reading(source=str(root), layout="LibriSpeech"))


def _split_of(path: Path, root: Path) -> str | None:
    """Name a split only if it lies below ``root``: a user who names it means all of it."""
    parts = path.relative_to(root).parts  # ..., split, speaker, chapter, file
    if len(parts) >= 4 and split_kind(parts[-4]):
        return parts[-4]
    return None
