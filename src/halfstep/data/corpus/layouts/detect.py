"""Telling a corpus's layout from its files."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from halfstep.data import audio
from halfstep.data.corpus.layouts import (
    columns,
    kaldi,
    lhotse,
    librispeech,
    manifests,
    paired,
    sphinx,
    table,
    workbook,
)
from halfstep.data.corpus.utterance import Corpus, Problem, joined, kind_of
from halfstep.data.text.encodings import require_text_encoding
from halfstep.runtime.errors import UsageError

MAX_TEXT_CHARACTERS = 20_000

_EXPECTED = (
    "Give a CSV, TSV or XLSX list with the columns 'path' and 'text', a NeMo or Lhotse manifest, a "
    "folder of audio beside .txt files, or a folder in the layout of Kaldi, Common Voice, Hugging "
    "Face, LJSpeech, LibriSpeech or SphinxTrain."
)
_LISTS = (*table.SUFFIXES, *workbook.SUFFIXES, *manifests.SUFFIXES)


def read_corpus(
    source: Path, allow_commands: bool = False, needs_text: bool = True, encoding: str | None = None
) -> Corpus:
    require_text_encoding(encoding)
    if not source.exists():
        raise UsageError(f"{source} does not exist. {_EXPECTED}")
    found = (_read_folder if source.is_dir() else _read_file)(source, needs_text, encoding)
    corpus = Corpus([], found.problems)
    for utterance in found.utterances:
        cause = None
        if (command := utterance.audio.command) and not allow_commands:
            cause = f"its audio comes from the command '{command}', run only with --allow-commands"
        elif len(utterance.text) > MAX_TEXT_CHARACTERS:
            cause = f"its transcript is over the limit of {MAX_TEXT_CHARACTERS:,} characters"
        corpus.take(cause or utterance, utterance.id, utterance.split)
    if not found.utterances:
        cause = "".join(f" ({p.id}: {p.cause})" for p in corpus.problems[:1])
        raise UsageError(f"{source} holds no utterances{cause}. {_EXPECTED}")
    return corpus


def _suffix(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).suffix.lower()


def _stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem.lower()


def _read_file(path: Path, needs_text: bool, encoding: str | None) -> Corpus:
    suffix = _suffix(path)
    if not path.is_file():
        raise UsageError(f"{path} is a device or a pipe. Save the list as a file.")
    if suffix in (".fileids", ".transcription"):
        return sphinx.read(path.with_suffix(".fileids"), split=False, encoding=encoding)
    if path.name.endswith(".trans.txt"):
        return librispeech.read([path], path.parent, encoding)
    if path.name in kaldi.FILES and (path.parent / kaldi.RECORDINGS).is_file():
        return kaldi.read(path.parent, needs_text, encoding)
    if suffix in audio.EXTENSIONS:
        raise UsageError(f"{path} is one audio file, without a transcript. {_EXPECTED}")
    if suffix in workbook.UNREADABLE:
        raise UsageError(f"{path} is in a format that halfstep does not read. Save it as CSV.")
    if suffix in workbook.SUFFIXES:
        return workbook.read(path, needs_text)
    if suffix in manifests.SUFFIXES:
        entries = list(manifests.entries(path, encoding))
        if lhotse.recognises(entries):
            return lhotse.read(path, entries, encoding)
        return manifests.read(path, entries)
    return table.read(path, needs_text, encoding)


def _read_folder(folder: Path, needs_text: bool, encoding: str | None, depth: int = 0) -> Corpus:
    if found := sphinx.lists_in(folder):
        return joined(sphinx.read(path, encoding=encoding) for path in found)
    if (folder / kaldi.RECORDINGS).is_file():
        return kaldi.read(folder, needs_text, encoding)
    inside = [path for path in sorted(folder.glob("[!.]*")) if not path.name.startswith("~$")]
    if lists := _lists(folder, [path for path in inside if path.is_file()]):
        return _read_lists(lists, folder, needs_text, encoding)
    if found := librispeech.lists_in(folder):
        return librispeech.read(found, folder, encoding)
    below = [path for path in inside if path.is_dir() and path.name not in paired.NOT_DATA]
    splits = [p for p in below if kind_of(p.name) and not (p / "phones.txt").exists()]  # lang_test
    if depth < 3 and splits and (splits == below or "train" in (kind_of(p.name) for p in splits)):
        parts = ((_read_folder(p, needs_text, encoding, depth + 1), p.name.lower()) for p in splits)
        corpus = joined(part.as_split(name) for part, name in parts)
        corpus.problems += _strays([path for path in inside if path not in splits], corpus)
        return corpus
    if depth < 3 and not any(map(_is_audio, inside)):
        if len(below) == 1:
            return _read_folder(below[0], needs_text, encoding, depth + 1)
        opened = (path for path in below if os.access(path, os.X_OK))
        if kaldis := [path.name for path in opened if (path / kaldi.RECORDINGS).is_file()]:
            raise _several(folder, "Kaldi folders", kaldis)
    return paired.read(folder, needs_text, encoding)


def _is_audio(path: Path) -> bool:
    return _suffix(path) in audio.EXTENSIONS and not path.name.startswith(".")


def _strays(others: Sequence[Path], corpus: Corpus) -> list[Problem]:
    """Audio that lies beside the splits' folders, and that none of them uses."""
    used = {u.audio.path.absolute() for u in corpus.utterances}
    used |= {
        parent for folder in {path.parent for path in used} for parent in (folder, *folder.parents)
    }
    unused = (path for path in others if path.absolute() not in used)
    strays = (path for path in unused if _is_audio(path) or any(map(_is_audio, path.rglob("*"))))
    return [
        Problem(str(p), "it is in no split's folder; move it, or give it as DATA") for p in strays
    ]


def _is_list(path: Path, sounds: set[str]) -> bool:
    if _suffix(path) in manifests.SUFFIXES:
        if _stem(path) in sounds or not path.stat().st_size:
            return False
        roles = columns.roles(manifests.keys_in(path)).keys()
        return lhotse.is_manifest(path) or ("path" in roles and bool(roles & {"text", "speaker"}))
    return _suffix(path) in _LISTS and not (_suffix(path) == ".txt" and _stem(path) in sounds)


def _lists(folder: Path, files: Sequence[Path]) -> dict[Path, str | None]:
    """With their splits: the lists named after splits, or else ``metadata``, or the only list."""
    sounds = {path.stem.lower() for path in files if _is_audio(path)}
    files = [path for path in files if _is_list(path, sounds)]
    if of_lhotse := [p for p in files if lhotse.is_manifest(p)]:
        return {p: lhotse.split_in(p) for p in of_lhotse if not lhotse.is_partner(p, of_lhotse)}
    # A workbook or a manifest beside a text list is a copy of it, unless it is of another split.
    if plain := [path for path in files if _suffix(path) in table.SUFFIXES[:-1]]:
        known = {None, *(kind_of(_stem(path)) for path in plain)}
        files = [p for p in files if _suffix(p) in table.SUFFIXES or kind_of(_stem(p)) not in known]
    tables = [path for path in files if _suffix(path) != ".txt"]
    by_split = [path for path in tables or files if kind_of(_stem(path))]
    if any(kind_of(_stem(p)) == "train" for p in by_split) or (by_split and by_split == tables):
        return {path: _stem(path) for path in by_split}
    main = [path for path in files if _stem(path) in ("metadata", "validated")]
    if len(chosen := main or tables) > 1:
        raise _several(folder, "lists", [path.name for path in chosen])
    return dict.fromkeys(chosen)


def _several(folder: Path, what: str, names: Sequence[str]) -> UsageError:
    listed = ", ".join(names[:12]) + (", ..." if names[12:] else "")
    return UsageError(f"{folder} holds several {what} ({listed}). Name the ones that you mean.")


def _read_lists(
    lists: dict[Path, str | None], folder: Path, needs_text: bool, encoding: str | None
) -> Corpus:
    corpus = joined(
        _read_file(path, needs_text, encoding).as_split(split) for path, split in lists.items()
    )
    first = next(iter(lists))
    if lhotse.is_manifest(first):  # cuts are often kept both before and after trimming
        corpus.utterances = list({(u.id, u.split): u for u in corpus.utterances}.values())
    elif _stem(first) == "metadata" and _has_file_names(first):
        named = [_split_of(u.audio.path, folder) for u in corpus.utterances]
        if "train" in map(kind_of, named):
            pairs = zip(corpus.utterances, named, strict=True)
            corpus.utterances = [dataclasses.replace(u, split=u.split or name) for u, name in pairs]
    return corpus


def _has_file_names(metadata: Path) -> bool:
    """As Hugging Face's have. It tells splits by the audio's folders."""
    with metadata.open("rb") as file:
        return b"file_name" in file.read(4096).replace(b"\0", b"")


def _split_of(path: Path, folder: Path) -> str | None:
    folders = path.relative_to(folder).parts[:-1] if path.is_relative_to(folder) else ()
    return next(filter(kind_of, folders), None)
