"""Language model files: ARPA as any toolkit or editor leaves it, and KenLM's binary form."""

import gzip
import io
import mmap
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from halfstep.data.text.encodings import UNDECODABLE, choose_encoding, is_utf8, say_undecodable
from halfstep.data.text.textfile import read_lines
from halfstep.runtime.errors import UsageError

_BINARY_MARK = b"mmap lm "
_GZIP_MARK = b"\x1f\x8b"
_SMALL_BYTES = 20 << 20
_ENCODING_SAMPLE_BYTES = 4 << 20
"""A large model's encoding is told from this much of its start, where its vocabulary is."""

_COUNT_LINE = re.compile(r"ngram\s+(\d+)\s*=\s*(\d+)", re.IGNORECASE)
_SECTION_LINE = re.compile(r"\\(\d+)-grams:", re.IGNORECASE)
_MIN_LOG_PROBABILITY = -99.0
_SENTENCE_MARKS = {"<s>": _MIN_LOG_PROBABILITY, "</s>": 0.0}
"""KenLM needs both. A model without them gets these unigrams, which let any sentence end."""


def is_binary(path: Path) -> bool:
    """Tell whether the file is in KenLM's binary form."""
    return _first_bytes(path).startswith(_BINARY_MARK)


def is_large(path: Path) -> bool:
    """Tell whether the file is so large that it is streamed, and that tidying it is slow."""
    return path.stat().st_size > _SMALL_BYTES


def is_in_utf8(path: Path) -> bool:
    """Tell whether an ARPA file is in UTF-8. KenLM finds the words of any other only if tidied."""
    with _open_bytes(path) as file:
        return is_utf8(file.read(_ENCODING_SAMPLE_BYTES))


def vocabulary(path: Path, encoding: str | None = None) -> list[str]:
    """Return the words of an ARPA or binary model, in the file's order."""
    if is_binary(path):
        return _binary_vocabulary(path)
    words = []
    for line in tidied(path, encoding):
        if line == _section_header(2):
            break
        if "\t" in line:
            words.append(_word_of(line))
    return words


def tidied(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield an ARPA file's text as KenLM wants it.

    That has no preamble, tabs between its fields, two orders or more, and both sentence marks.
    """
    parts = _tidy_parts(path, encoding)
    header = next(parts)
    unigrams = [next(parts)]  # the section's title
    next_title = ""
    for part in parts:
        if part.startswith("\n"):
            next_title = part
            break
        unigrams.append(part)

    words = {_word_of(entry) for entry in unigrams[1:]}
    unigrams += [
        f"{score}\t{mark}\n" for mark, score in _SENTENCE_MARKS.items() if mark not in words
    ]
    yield re.sub(r"(?<=ngram 1=)\d+", str(len(unigrams) - 1), header)
    yield from unigrams
    yield next_title
    yield from parts


def _word_of(unigram: str) -> str:
    return unigram.split("\t")[1].rstrip("\n")


def _tidy_parts(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the header, and each section's title and entries. A title starts with a newline."""
    announced: dict[int, int] = {}  # the number of n-grams of each order, by the header
    counted: dict[int, int] = {}
    order = 0  # of the current section; 0 before the first
    for number, raw_line in enumerate(_lines(path, encoding), 1):
        line = raw_line.strip(" \t\r\n")
        if not line:
            continue
        section = _SECTION_LINE.fullmatch(line) if line[0] == "\\" else None
        if section and announced:
            if not order:
                yield _data_header(announced)
            order = int(section[1])
            counted[order] = 0
            yield _section_header(order)
        elif not order:
            _read_header_line(line, announced)
        elif line.lower() == "\\end\\":
            break
        else:
            counted[order] += 1
            may_back_off = order < len(announced)
            yield _tidy_entry(line, order, may_back_off, f"{path} line {number}")

    if not order:
        raise UsageError(f"{path} is not an ARPA or KenLM model. 'halfstep lm' makes one.")
    _require_counts(path, announced, counted)
    if len(announced) == 1:
        yield _section_header(2)
    yield "\n\\end\\\n"


def _read_header_line(line: str, announced: dict[int, int]) -> None:
    count = _COUNT_LINE.fullmatch(line)
    if count:
        announced[int(count[1])] = int(count[2])
    elif line.lower() == "\\data\\":
        announced.clear()  # what came before was a preamble that describes the format


def _data_header(announced: dict[int, int]) -> str:
    sizes = {2: 0} | announced
    return "\\data\\\n" + "".join(f"ngram {order}={sizes[order]}\n" for order in sorted(sizes))


def _section_header(order: int) -> str:
    return f"\n\\{order}-grams:\n"


def _require_counts(path: Path, announced: dict[int, int], counted: dict[int, int]) -> None:
    for order, size in announced.items():
        count = counted.get(order, 0)
        if count != size:
            raise UsageError(
                f"{path} announces {size:,} {order}-grams, but has {count:,}. It may be cut "
                "short: copy it again."
            )


def _tidy_entry(line: str, order: int, may_back_off: bool, where: str) -> str:
    first, *fields = line.replace("\t", " ").split(" ")
    fields = [field for field in fields if field]
    try:
        if len(fields) not in (order, order + 1):
            raise ValueError
        log_probability = min(max(float(first), _MIN_LOG_PROBABILITY), 0.0)
        has_backoff = may_back_off and len(fields) > order
        backoff = f"\t{float(fields[order])}" if has_backoff else ""
    except ValueError:
        raise UsageError(
            f"{where} is not a log-probability, {order} word(s) and perhaps a back-off weight. "
            "Fix the line, or copy the file again."
        ) from None
    return f"{log_probability}\t{' '.join(fields[:order])}{backoff}\n"


def _binary_vocabulary(path: Path) -> list[str]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = content.rfind(b"<unk>\0")  # the words are the file's last part
        if start < 0:
            raise UsageError(f"{path} is cut short, or lacks its words. Use its ARPA file.")
        return content[start:].decode(errors="replace").split("\0")[:-1]


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(64)
    except OSError as error:
        raise UsageError(
            f"Cannot read the language model {path}: {error.strerror}. 'halfstep lm' makes one."
        ) from None


def _is_gzip(path: Path) -> bool:
    return _first_bytes(path).startswith(_GZIP_MARK)


@contextmanager
def _open_bytes(path: Path) -> Iterator[gzip.GzipFile | io.BufferedReader]:
    try:
        with gzip.open(path) if _is_gzip(path) else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UsageError(f"{path} is cut short or damaged ({error}). Copy it again.") from None


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    has_true_suffix = _is_gzip(path) == (path.suffix == ".gz")
    if has_true_suffix and not is_large(path):
        yield from read_lines(path, encoding)
        return
    with _open_bytes(path) as file:
        codec = choose_encoding(file.read(_ENCODING_SAMPLE_BYTES), path, encoding)
        file.seek(0)
        has_named_bad_bytes = False
        for number, line in enumerate(io.TextIOWrapper(file, codec, errors="replace"), 1):
            if UNDECODABLE in line and not has_named_bad_bytes:
                say_undecodable(path, number, codec)
                has_named_bad_bytes = True
            yield line
