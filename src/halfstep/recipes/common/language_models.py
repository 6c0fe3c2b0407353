"""Making a language model of a user's text, and opening a user's language model."""

import gzip
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from halfstep.data.corpus.holdout import hold_out
from halfstep.data.corpus.layouts import folders, kaldi
from halfstep.data.corpus.layouts.splits import CorpusReader
from halfstep.data.corpus.records import say_readings
from halfstep.data.text import arpa, scripts
from halfstep.data.text.normaliser import Normaliser, usual_case
from halfstep.data.text.textfile import read_lines
from halfstep.decoding import kneser_ney
from halfstep.decoding.language import KenLMError, LanguageModel
from halfstep.recipes.common import corpora, normalising
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say
from halfstep.runtime.system.files import rename, require_new_file

_LIST_SUFFIXES = (*folders.LIST_SUFFIXES, ".fileids", ".transcription", ".stm")
_AUDIO_FILE_IN_A_COLUMN = re.compile(rb"\.(wav|flac|mp3|m4a|ogg|opus)\"?[|,;\t]", re.IGNORECASE)
_SENTENCE_MARKS = re.compile(r"</?s>", re.IGNORECASE)
_UNKNOWN_WORD = re.compile(r"<unk>", re.IGNORECASE)
_CONTROL_CHARACTER = re.compile("[\x01-\x08\x0e-\x1f]")
_DIGIT_IN_FIRST_WORD = re.compile(r"\S*\d")

# How much of a file is looked at to tell what it holds.
_SAMPLED_BYTES = 1000
_SAMPLED_LINES = 10_000
_MIN_CHARACTERS_PER_CONTROL = 50

_PLAIN_TEXT_HINT = "To take all of a text, save it as .txt with a sentence on each line."


class _Line(NamedTuple):
    """A sentence, with its language if a list names that."""

    text: str
    language: str | None = None


def load(
    path: Path,
    more_words: Iterable[str] = (),
    encoding: str | None = None,
    lower: Callable[[str], str] = str.lower,
) -> LanguageModel:
    """Open an ARPA file, gzipped or not, or a KenLM binary.

    Any of ``more_words`` that it lacks can be decoded too, with the score of an unknown word.
    Words that ``lower`` makes equal are one word.
    """
    words = arpa.vocabulary(path, encoding)
    try:
        if arpa.is_binary(path):
            return LanguageModel(path, words, more_words, lower)
        # Tidying takes longer than KenLM's own reading, but KenLM knows no legacy encoding.
        if arpa.is_large(path) and arpa.is_in_utf8(path):
            with suppress(KenLMError):
                return LanguageModel(path, words, more_words, lower)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            tidy_copy = Path(folder, "lm.arpa")
            with tidy_copy.open("w", encoding="utf-8", newline="") as file:
                file.writelines(arpa.tidied(path, encoding))
            return LanguageModel(tidy_copy, words, more_words, lower)
    except KenLMError as reason:
        raise UsageError(
            f"KenLM cannot read {path}: {reason}. Make it again, as ARPA of order "
            f"{kneser_ney.MAX_ORDER} or less."
        ) from None
    except OSError as error:
        raise UsageError(
            f"Cannot write a tidy copy of {path}: {error.strerror}. Make room, or set TMPDIR."
        ) from None


def write(
    sources: Sequence[Path],
    order: int,
    out: Path | None,
    *,
    skip_held_out: bool = True,
    encoding: str | None = None,
    columns: str | None = None,
    language: str | None = None,
    normalise: bool = True,
) -> None:
    """Estimate an n-gram language model, and write it in ARPA format.

    Args:
        sources: Texts with a sentence on each line, or corpora.
        order: The longest n-gram.
        out: A new file, which is written whole or not at all. ``None`` is standard output.
        skip_held_out: Leave out what a run would hold out of a corpus without a development set.
        encoding: The value of ``--encoding``.
        columns: The value of ``--columns``. With it, every source is a corpus.
        language: The value of ``--language``.
        normalise: Whether to drop case, punctuation and tags.
    """
    if out:
        require_new_file(out)
    if not 1 <= order <= kneser_ney.MAX_ORDER:
        raise UsageError(f"--order must be from 1 to {kneser_ney.MAX_ORDER}, not {order}.")

    # No audio is read, so no command is run.
    reader = CorpusReader(allow_commands=True, encoding=encoding, columns=columns)
    lines = _read_sources(sources, skip_held_out, reader)
    sample = lines[:: len(lines) // _SAMPLED_LINES + 1]
    normaliser = _normaliser_for(sample, language, normalise)
    texts = [line.text for line in lines]
    normalising.say_tags(normaliser, list(map(_without_markers, texts)), "are left out")
    splits_runs = scripts.lacks_word_spaces(normaliser(line.text) for line in sample)
    if splits_runs:
        say("The text has no spaces between its words, so a dictionary splits it.")
    if not any(_sentences(lines, normaliser, splits_runs)):
        names = ", ".join(str(source) for source in sources)
        raise UsageError(f"There is no word in {names}. Give a text with a sentence on each line.")

    sentences = _sentences(lines, normaliser, splits_runs)
    chunks = (chunk.encode() for chunk in kneser_ney.arpa(sentences, order))
    if out is None:
        sys.stdout.buffer.writelines(chunks)
    else:
        _write_file(out, chunks)


def _write_file(out: Path, chunks: Iterable[bytes]) -> None:
    partial = out.with_name(f".{out.name}.partial")
    open_file = gzip.open if out.suffix == ".gz" else open
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with open_file(partial, "wb") as file:
            file.writelines(chunks)
        rename(partial, out)
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _normaliser_for(sample: Sequence[_Line], language: str | None, is_on: bool) -> Normaliser:
    texts = [_without_markers(line.text) for line in sample]
    normaliser = Normaliser(case=usual_case(texts), is_on=is_on)
    normalising.warn_if_case_matters(normaliser, texts)
    return normalising.with_language(normaliser, language, sample)


def _without_markers(text: str) -> str:
    return _UNKNOWN_WORD.sub(" ", _SENTENCE_MARKS.sub(" ", text)) if "<" in text else text


def _sentences(
    lines: Iterable[_Line], normaliser: Normaliser, splits_runs: bool
) -> Iterator[list[str]]:
    """Give the words of each line that has any, normalised as transcripts are.

    ``<unk>`` stays, since it tells the model where words that it lacks are likely.
    """
    for line in lines:
        words = []
        for stretch in _UNKNOWN_WORD.split(_SENTENCE_MARKS.sub(" ", line.text)):
            words += [*normaliser.for_row(line.language)(stretch).split(), kneser_ney.UNKNOWN]
        words.pop()
        if splits_runs:
            words = [word for run in words for word in scripts.split_words(run)]
        if words:
            yield words


def _read_sources(
    sources: Sequence[Path], skip_held_out: bool, reader: CorpusReader
) -> list[_Line]:
    lines: list[_Line] = []
    corpus_sources = []
    for source in sources:
        if reader.columns or _is_corpus(source):
            corpus_sources.append(source)
        else:
            lines += map(_Line, _read_text(source, reader.encoding))
    if corpus_sources:
        lines += _training_transcripts(corpus_sources, skip_held_out, reader)
    return lines


def _is_corpus(source: Path) -> bool:
    suffix = Path(source.name.removesuffix(".gz")).suffix.lower()
    is_kaldi = source.name in kaldi.FILES and (source.parent / kaldi.RECORDINGS).is_file()
    if source.is_dir() or is_kaldi or suffix in _LIST_SUFFIXES:
        return True
    with suppress(OSError), source.open("rb") as file:
        start = file.read(_SAMPLED_BYTES).replace(b"\0", b"")  # UTF-16 then looks like ASCII
        return _AUDIO_FILE_IN_A_COLUMN.search(start) is not None
    return False


def _read_text(path: Path, encoding: str | None) -> list[str]:
    """Read a file with a sentence on each line, which in Kaldi's ``text`` follows an id."""
    lines = read_lines(path, encoding)
    sample = [line for line in lines[:_SAMPLED_LINES] if line.strip()]
    sample_text = " ".join(sample)
    controls = len(_CONTROL_CHARACTER.findall(sample_text))
    if "\\data\\" in sample or controls > len(sample_text) / _MIN_CHARACTERS_PER_CONTROL:
        kind = "binary data" if controls else "a language model already"
        raise UsageError(f"{path} is {kind}. Give a text with a sentence on each line.")

    ids = {line.split()[0] for line in sample if _DIGIT_IN_FIRST_WORD.match(line)}
    if path.name == "text" and sample and len(ids) == len(sample):
        say(f"Reading {path} as Kaldi's, without the id that starts each line.")
        return ["".join(line.split(maxsplit=1)[1:]) for line in lines]
    return lines


def _training_transcripts(
    sources: Sequence[Path], skip_held_out: bool, reader: CorpusReader
) -> list[_Line]:
    """Give only what a run would train on, so that tuning and scores stay honest."""
    try:
        train, dev = reader.training(sources)
    except UsageError as error:
        raise UsageError(f"{error} {_PLAIN_TEXT_HINT}") from None
    say_readings(train.readings)
    corpora.say_left_out(train.problems)
    utterances = train.utterances
    if skip_held_out and not dev.utterances:
        utterances, _ = hold_out(utterances)
    say(f"Taking the {len(utterances):,} transcripts that a run would train on. {_PLAIN_TEXT_HINT}")
    return [_Line(utterance.text, utterance.language) for utterance in utterances]
