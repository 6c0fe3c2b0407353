"""Telling from the names and first bytes of a folder's files which of them describe its corpus."""

from collections.abc import Sequence
from pathlib import Path

from halfstep.data import audio
from halfstep.data.corpus.layouts import lhotse
from halfstep.data.corpus.lists import headers, manifests, text_lists, workbook
from halfstep.data.corpus.locate import is_file
from halfstep.data.corpus.records import Corpus, Problem
from halfstep.data.corpus.split_names import split_kind
from halfstep.runtime.errors import UsageError

LIST_SUFFIXES = (*text_lists.DELIMITED_SUFFIXES, *workbook.SUFFIXES, *manifests.SUFFIXES)
"""Of the files that are lists, if they describe a corpus at all."""

_TEXT_SUFFIXES = (*text_lists.DELIMITED_SUFFIXES, *text_lists.PLAIN_SUFFIXES)
_LIBRITTS_TABLES = ("reader_book.tsv", "eval_sentences10.tsv", ".book.tsv", ".trans.tsv")
_MAIN_LIST_STEMS = ("metadata", "validated")
_MAX_NAMES_SHOWN = 12


def suffix_of(path: Path) -> str:
    """Return the suffix in lower case, looking through a final ``.gz``."""
    return Path(path.name.removesuffix(".gz")).suffix.lower()


def stem_of(path: Path) -> str:
    """Return the stem in lower case, looking through a final ``.gz``."""
    return Path(path.name.removesuffix(".gz")).stem.lower()


def is_audio(path: Path) -> bool:
    """Tell whether the name is that of an audio file that is not hidden."""
    return suffix_of(path) in audio.EXTENSIONS and not path.name.startswith(".")


def choose_lists(folder: Path, files: Sequence[Path]) -> dict[Path, str | None]:
    """Choose the lists to read among a folder's files, each with its split.

    These are the lists named after splits, or else ``metadata``, or else the only list.
    """
    audio_stems = {path.stem.lower() for path in files if is_audio(path)}
    lists = [path for path in files if _is_list(path, audio_stems)]
    of_lhotse = [path for path in lists if lhotse.is_manifest(path)]
    if of_lhotse:
        uncovered = [path for path in of_lhotse if not lhotse.is_covered(path, of_lhotse)]
        return {path: lhotse.split_in_name(path) for path in uncovered}

    lists = _without_copies(lists)
    certain = [path for path in lists if suffix_of(path) in LIST_SUFFIXES]  # not a README
    by_split = [path for path in certain or lists if _split_kind(path)]
    has_train = any(_split_kind(path) == "train" for path in by_split)
    if has_train or (by_split and by_split == certain):
        return {path: stem_of(path) for path in by_split}

    chosen = [path for path in lists if _is_main_list(path)] or certain
    if len(chosen) > 1:
        raise ambiguity_error(folder, "lists", [path.name for path in chosen])
    return dict.fromkeys(chosen)


def has_usual_list(folder: Path) -> bool:
    """Tell whether a folder has a list that is named ``metadata``, or after the training split."""
    stems = ("train", *_MAIN_LIST_STEMS)
    names = [stem + suffix for stem in stems for suffix in LIST_SUFFIXES]
    return any(is_file(folder / name) for name in names)


def ambiguity_error(folder: Path | str, what: str, names: Sequence[str]) -> UsageError:
    """Make the error for a folder that holds several corpora."""
    listed = ", ".join(names[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        listed += ", ..."
    return UsageError(f"{folder} holds several {what} ({listed}). Name the ones that you mean.")


def stray_audio(others: Sequence[Path], corpus: Corpus) -> list[Problem]:
    """Name the audio that lies beside the splits' folders, and that none of them uses."""
    used = {u.audio.path.absolute() for u in corpus.utterances}
    for folder in {path.parent for path in used}:
        used.update((folder, *folder.parents))
    problems = []
    for path in others:
        if path.absolute() in used:
            continue
        if is_audio(path) or any(map(is_audio, path.rglob("*"))):
            cause = "it is in no split's folder; move it, or give it as DATA"
            problems.append(Problem(str(path), cause))
    return problems


def _is_main_list(path: Path) -> bool:
    stem = stem_of(path)
    return stem in _MAIN_LIST_STEMS or stem.startswith("ss-corpus-")  # Common Voice's


def _split_kind(path: Path) -> str | None:
    return split_kind(stem_of(path))


def _is_list(path: Path, audio_stems: set[str]) -> bool:
    suffix = suffix_of(path)
    describes_one_clip = stem_of(path) in audio_stems
    if suffix in text_lists.PLAIN_SUFFIXES:
        return not describes_one_clip
    if _describes_libritts(path):
        return False
    if suffix not in manifests.SUFFIXES:
        return suffix in LIST_SUFFIXES
    if describes_one_clip or not path.stat().st_size:
        return False
    keys = manifests.leading_keys(path)
    has_labels = any(headers.columns_named(role, keys) for role in ("speaker", "label"))
    is_funasr = "key" in keys and "source" in keys
    has_audio = is_funasr or bool(headers.columns_named("path", keys))
    return lhotse.is_manifest(path) or (has_audio and (has_labels or headers.names_text(keys)))


def _describes_libritts(path: Path) -> bool:
    """Tell whether a file is one of LibriTTS's tables, none of which lists its audio."""
    if path.name == "speakers.tsv":
        return any(split_kind(other.name) for other in path.parent.glob("*/"))
    return path.name.endswith(_LIBRITTS_TABLES)


def _without_copies(lists: list[Path]) -> list[Path]:
    """Drop a workbook or a manifest beside a text list, unless it is of another split."""
    delimited = [path for path in lists if suffix_of(path) in text_lists.DELIMITED_SUFFIXES]
    if not delimited:
        return lists
    covered = {None, *map(_split_kind, delimited)}
    return [
        path
        for path in lists
        if suffix_of(path) in _TEXT_SUFFIXES or _split_kind(path) not in covered
    ]
