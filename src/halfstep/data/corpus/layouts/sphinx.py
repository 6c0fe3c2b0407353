"""SphinxTrain: ``etc/NAME_SPLIT.fileids`` and ``.transcription``, with audio under ``wav/``."""

import re
from pathlib import Path, PurePosixPath

from halfstep.data.audio.source import Source
from halfstep.data.corpus.locate import locate
from halfstep.data.corpus.reading import Reading
from halfstep.data.corpus.records import Corpus, Utterance
from halfstep.data.text.textfile import read_lines

_LINE = re.compile(r"(?P<text>.*)\((?P<id>[^()]++)\)\s*+")
_MARKERS = re.compile(r"</?s>|<sil>|\+\+\S+?\+\+", re.IGNORECASE)


def lists_in(folder: Path) -> list[Path]:
    """Find the ``.fileids`` file of each split."""
    return sorted(folder.glob("etc/[!.]*.fileids"))


def read(fileids: Path, split: str | None, encoding: str | None = None) -> Corpus:
    """Read a ``.fileids`` file and the transcription beside it, as the split ``split``.

    Lines are paired by id and not by order, so that one lost line does not shift the rest.
    """
    corpus = Corpus()
    transcription = fileids.with_suffix(".transcription")
    unpaired_texts: dict[str, list[str]] = {}  # by id, which two speakers may share
    for number, line in enumerate(read_lines(transcription, encoding), 1):
        match = _LINE.fullmatch(line)
        if match:
            text = " ".join(_MARKERS.sub(" ", match["text"]).split())
            unpaired_texts.setdefault(_as_path(match["id"]).name, []).append(text)
        elif line.strip():
            corpus.add_problem(f"{transcription} line {number}", "it does not end in '(id)'", split)

    root = fileids.absolute().parent.parent
    entries = [_as_path(line) for line in read_lines(fileids, encoding) if line.strip()]
    for entry in entries:
        texts = unpaired_texts.get(entry.name)
        if texts:
            audio = Source(locate(str(entry), [root / "wav", root]))
            speaker = entry.parent.name or None
            corpus.append(Utterance(entry.name, audio, texts.pop(0), speaker, split))
        else:
            corpus.add_problem(entry.name, f"it has no line in {transcription}", split)

    for name, texts in unpaired_texts.items():
        if texts:
            corpus.add_problem(name, f"it has no line in {fileids}", split)
    return corpus.read_as(Reading(source=str(fileids), layout="SphinxTrain's list"))


def _as_path(text: str) -> PurePosixPath:
    return PurePosixPath(text.strip().replace("\\", "/"))
