"""Making a language model of a user's text, and opening a user's language model."""

import gzip
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from halfstep.data.corpus.layouts import kaldi, manifests, table, workbook
from halfstep.data.corpus.layouts.splits import Reader
from halfstep.data.corpus.utterance import hold_out, say_problems
from halfstep.data.text import arpa
from halfstep.data.text.textfile import read_lines
from halfstep.data.text.units import normalise, usual_case
from halfstep.decoding import kneser_ney
from halfstep.decoding.language import LanguageModel, Refused
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say
from halfstep.runtime.system.files import rename, require_new_file

_LISTS = {*table.SUFFIXES, *workbook.SUFFIXES, *manifests.SUFFIXES, ".fileids", ".transcription"}
_SENTENCE_MARKS = re.compile(r"</?s>", re.IGNORECASE)
_LISTED_AUDIO = re.compile(rb"\.(wav|flac|mp3|m4a|ogg|opus)\"?[|,;\t]", re.IGNORECASE)
_PLAIN = "To take all of a text, save it as .txt with a sentence on each line."
_CONTROL = re.compile("[\x01-\x08\x0e-\x1f]")
_CASE_SAMPLE = 10_000


def write(
    sources: Sequence[Path],
    order: int,
    out: Path | None,
    hold_some: bool = True,
    *,
    encoding: str | None = None,
) -> None:
    """To a new file, whole or not at all, or to standard output."""
    if out:
        require_new_file(out)
    parts = (part.encode() for part in _estimate(sources, order, hold_some, encoding))
    if out is None:
        sys.stdout.buffer.writelines(parts)
        return
    partial, opener = (
        out.with_name(f".{out.name}.partial"),
        gzip.open if out.suffix == ".gz" else open,
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with opener(partial, "wb") as file:
            file.writelines(parts)
        rename(partial, out)
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _estimate(
    sources: Sequence[Path], order: int, hold_some: bool, encoding: str | None
) -> Iterator[str]:
    """An ARPA file in parts, of text that is normalised as transcripts are."""
    if not 1 <= order <= kneser_ney.MAX_ORDER:
        raise UsageError(f"--order must be from 1 to {kneser_ney.MAX_ORDER}, not {order}.")
    lines = _lines(sources, hold_some, encoding)
    case = usual_case(lines[:: len(lines) // _CASE_SAMPLE + 1])

    def words(line: str) -> list[str]:
        if "<" not in line:
            return normalise(line, case).split()
        found = normalise(_SENTENCE_MARKS.sub(" ", line), case).split()
        return [kneser_ney.UNKNOWN if word == "<UNK>" else word for word in found]

    if not any(map(words, lines)):
        named = ", ".join(map(str, sources))
        raise UsageError(f"There is no word in {named}. Give a text with a sentence on each line.")
    return kneser_ney.arpa(filter(None, map(words, lines)), order)


def _is_corpus(source: Path) -> bool:
    suffix = Path(source.name.removesuffix(".gz")).suffix.lower()
    is_kaldi = source.name in kaldi.FILES and (source.parent / kaldi.RECORDINGS).is_file()
    if source.is_dir() or is_kaldi or suffix in _LISTS - {".txt"}:
        return True
    with suppress(OSError), source.open("rb") as file:
        return bool(_LISTED_AUDIO.search(file.read(1000).replace(b"\0", b"")))
    return False


def _sentences(path: Path, encoding: str | None) -> list[str]:
    lines = read_lines(path, encoding)
    first = [line for line in lines[:_CASE_SAMPLE] if line.strip()]
    controls = len(_CONTROL.findall(sample := " ".join(first)))
    if "\\data\\" in first or controls > len(sample) / 50:
        kind = "binary data" if controls else "a language model already"
        raise UsageError(f"{path} is {kind}. Give a text with a sentence on each line.")
    starts = {line.split()[0] for line in first if re.match(r"\S*\d", line)}
    if path.name == "text" and first and len(starts) == len(first):
        say(f"Reading {path} as Kaldi's, without the id that starts each line.")
        return ["".join(line.split(maxsplit=1)[1:]) for line in lines]
    return lines


def _lines(sources: Sequence[Path], hold_some: bool, encoding: str | None) -> list[str]:
    """Of the corpora only what ``train`` would train on, so that tuning and scores stay honest."""
    lines = [
        line
        for source in sources
        if not _is_corpus(source)
        for line in _sentences(source, encoding)
    ]
    if listed := list(filter(_is_corpus, sources)):
        try:
            train, dev = Reader(allow_commands=True, encoding=encoding).training(
                listed
            )  # no audio is read
        except UsageError as error:
            raise UsageError(f"{error} {_PLAIN}") from None
        say_problems(train.problems, "'halfstep check' lists them all.")
        taken = (
            hold_out(train.utterances)[0] if hold_some and not dev.utterances else train.utterances
        )
        say(f"Taking the {len(taken):,} transcripts that a run would train on. {_PLAIN}")
        lines += [utterance.text for utterance in taken]
    return lines


def load(path: Path, more_words: Iterable[str] = (), encoding: str | None = None) -> LanguageModel:
    """An ARPA file, gzipped or not, or a KenLM binary."""
    words = arpa.vocabulary(path, encoding)
    try:
        if arpa.is_binary(path):
            return LanguageModel(path, words, more_words)
        # Tidying takes longer than KenLM's own reading, but KenLM knows no legacy encoding.
        if arpa.is_large(path) and arpa.is_in_utf8(path):
            with suppress(Refused):
                return LanguageModel(path, words, more_words)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            with (tidy := Path(folder, "lm.arpa")).open("w", encoding="utf-8", newline="") as file:
                file.writelines(arpa.tidied(path, encoding))
            return LanguageModel(tidy, words, more_words)
    except Refused as reason:
        raise UsageError(
            f"KenLM cannot read {path}: {reason}. Make it again, as ARPA of order "
            f"{kneser_ney.MAX_ORDER} or less."
        ) from None
    except OSError as error:
        raise UsageError(
            f"Cannot write a tidy copy of {path}: {error.strerror}. Make room, or set TMPDIR."
        ) from None
