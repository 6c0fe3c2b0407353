"""SphinxTrain: ``etc/NAME_SPLIT.fileids`` and ``.transcription``, with audio under ``wav/``."""

import re
from pathlib import Path, PurePosixPath

from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts.locate import locate
from halfstep.data.corpus.utterance import Corpus, Problem, Utterance, kind_of
from halfstep.data.text.textfile import read_lines

_LINE = re.compile(r"(.*?)\(\s*([^()]+?)\s*\)\s*")
_MARKERS = re.compile(r"</?s>|<sil>|\+\+\S+?\+\+", re.IGNORECASE)


def lists_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("etc/[!.]*.fileids"))


def read(fileids: Path, split: bool = True, encoding: str | None = None) -> Corpus:
    """Lines are paired by id and not by order, so that one lost line does not shift the rest."""
    corpus, name = Corpus(), kind_of(fileids.stem) if split else None
    transcription = fileids.with_suffix(".transcription")
    texts: dict[str, list[str]] = {}
    for number, line in enumerate(read_lines(transcription, encoding), 1):
        if match := _LINE.fullmatch(line):
            text = " ".join(_MARKERS.sub(" ", match[1]).split())
            texts.setdefault(_path(match[2]).name, []).append(text)
        elif line.strip():
            where = f"{transcription} line {number}"
            corpus.problems.append(Problem(where, "it does not end in '(id)'", name))
    root = fileids.absolute().parent.parent
    for entry in (_path(line) for line in read_lines(fileids, encoding) if line.strip()):
        if waiting := texts.get(entry.name):
            audio = Source(locate(str(entry), [root / "wav", root]))
            speaker = entry.parent.name or None
            corpus.utterances.append(Utterance(entry.name, audio, waiting.pop(0), speaker, name))
        else:
            corpus.problems.append(Problem(entry.name, f"it has no line in {transcription}", name))
    unlisted = (key for key, left in texts.items() if left)
    corpus.problems += [Problem(key, f"it has no line in {fileids}", name) for key in unlisted]
    return corpus


def _path(text: str) -> PurePosixPath:
    return PurePosixPath(text.strip().replace("\\", "/"))
