"""Telling a corpus's layout from its files."""

from collections.abc import Sequence
from pathlib import Path

from halfstep.data import audio
from halfstep.data.corpus import Corpus, kind_of
from halfstep.data.layouts import librispeech, sphinx, table
from halfstep.runtime.console import say
from halfstep.runtime.errors import UsageError

_EXPECTED = (
    "Give a CSV or TSV list with the columns 'path' and 'text', or a folder in the layout of "
    "LJSpeech, LibriSpeech or SphinxTrain."
)


def read_corpus(source: Path) -> Corpus:
    if not source.exists():
        raise UsageError(f"{source} does not exist. {_EXPECTED}")
    corpus = _read_folder(source) if source.is_dir() else _read_file(source)
    if not corpus.utterances:
        cause = "".join(f" ({p.id}: {p.cause})" for p in corpus.problems[:1])
        raise UsageError(f"{source} holds no utterances{cause}. {_EXPECTED}")
    return corpus


def _read_file(path: Path) -> Corpus:
    if path.suffix in (".fileids", ".transcription"):
        return sphinx.read(path.with_suffix(".fileids"), split=False)
    if path.name.endswith(".trans.txt"):
        return librispeech.read(path, path.parent)
    if path.suffix.lower() in audio.EXTENSIONS:
        raise UsageError(f"{path} is one audio file, without a transcript. {_EXPECTED}")
    return table.read(path)


def _read_folder(folder: Path) -> Corpus:
    corpus = Corpus()
    if found := sphinx.lists_in(folder):
        parts = [sphinx.read(path) for path in found]
    elif not (parts := _read_lists(folder)):
        parts = [librispeech.read(path, folder) for path in librispeech.lists_in(folder)]
    for part in parts:
        corpus.add(part)
    return corpus


def _read_lists(folder: Path) -> list[Corpus]:
    """The lists that are named after splits, or else ``metadata.csv``, or else the only list."""
    files = [p for p in sorted(folder.glob("[!.]*")) if p.suffix.lower() in table.SUFFIXES]
    tables = [p for p in files if p.suffix.lower() != ".txt"]
    by_split = [p for p in tables or files if kind_of(p.stem)]
    metadata = [p for p in files if p.stem.lower() == "metadata"]
    if any(kind_of(p.stem) == "train" for p in by_split) or (by_split and by_split == tables):
        return [table.read(path, path.stem.lower()) for path in by_split]
    if len(chosen := metadata or tables) > 1:
        names = ", ".join(path.name for path in chosen)
        raise UsageError(f"{folder} holds several lists ({names}). Name the ones that you mean.")
    return [table.read(path) for path in chosen]


def read_training(sources: Sequence[Path]) -> tuple[Corpus, Corpus]:
    """The training and development splits. What belongs to no split is for training."""
    train, dev = Corpus(), Corpus()
    for source in sources:
        corpus = read_corpus(source)
        lacks = f"{source} has no training split, only {', '.join(corpus.splits)}"
        if corpus.select("train").utterances or corpus.select(None).utterances:
            train.add(corpus.select("train"))
            train.add(corpus.select(None))
            dev.add(corpus.select("dev"))
        elif len(corpus.splits) == 1:
            say(f"{lacks}, so that is trained on. Scores on it will mean little.")
            train.add(corpus)
        else:
            raise UsageError(f"{lacks}. To train on one of those, name its own folder or list.")
    return train, dev


def read_split(sources: Sequence[Path], *preferred: str, or_all: bool) -> Corpus:
    """From each source the first of the ``preferred`` splits that it has, or all if it has none."""
    chosen = Corpus()
    for source in sources:
        corpus = read_corpus(source)
        parts = (corpus.select(split) for split in preferred)
        part = next((part for part in parts if part.utterances), None)
        if part is None and preferred != ("all",) and (len(corpus.splits) > 1 or not or_all):
            raise UsageError(
                f"{source} has no split '{preferred[0]}'. Its splits are: "
                f"{', '.join([*corpus.splits, 'all'])}."
            )
        chosen.add(part or corpus)
    return chosen
