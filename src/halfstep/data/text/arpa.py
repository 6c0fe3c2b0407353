"""Language model files: ARPA as any toolkit or editor leaves it, and KenLM's binary form."""

import gzip
import itertools
import mmap
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from halfstep.data.text.textfile import read_lines
from halfstep.runtime.errors import UsageError

_BINARY_MARK = b"mmap lm "
_SMALL_BYTES = 20 << 20
_COUNT = re.compile(r"ngram\s+(\d+)\s*=\s*(\d+)", re.IGNORECASE)
_SECTION = re.compile(r"\\(\d+)-grams:", re.IGNORECASE)


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(64)
    except OSError as error:
        raise UsageError(
            f"Cannot read the language model {path}: {error.strerror}. 'halfstep lm' makes one."
        ) from None


def is_binary(path: Path) -> bool:
    return _head(path).startswith(_BINARY_MARK)


def is_large(path: Path) -> bool:
    return path.stat().st_size > _SMALL_BYTES


def vocabulary(path: Path) -> list[str]:
    if not is_binary(path):
        lines = itertools.takewhile(lambda line: line != "\n\\2-grams:\n", tidied(path))
        return [line.split("\t")[1].rstrip("\n") for line in lines if "\t" in line]
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if (start := content.rfind(b"<unk>\0")) < 0:  # the words are the file's last part
            raise UsageError(f"{path} is cut short, or lacks its words. Use its ARPA file.")
        return content[start:].decode(errors="replace").split("\0")[:-1]


def _lines(path: Path) -> Iterator[str]:
    is_zipped = _head(path).startswith(b"\x1f\x8b")
    if not is_large(path) and is_zipped == (path.suffix == ".gz"):
        yield from read_lines(path)
        return
    opener = gzip.open if is_zipped else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            yield from file
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is cut short or damaged ({error}). Copy it again.") from None


def tidied(path: Path) -> Iterator[str]:
    """The file's lines as KenLM wants them: no preamble, tabs, two orders or more."""
    lines = ((number, line.strip(" \t\r\n")) for number, line in enumerate(_lines(path), 1))
    sizes, found, order = dict[int, int](), dict[int, int](), 0
    for number, line in (pair for pair in lines if pair[1]):
        if not order and line.lower() == "\\data\\":
            sizes = {}  # a preamble may describe the format
        elif not order and (count := _COUNT.fullmatch(line)):
            sizes[int(count[1])] = int(count[2])
        elif sizes and line[0] == "\\" and (section := _SECTION.fullmatch(line)):
            if not order:
                listed = ({2: 0} | sizes).items()
                yield "\\data\\\n" + "".join(f"ngram {n}={size}\n" for n, size in sorted(listed))
            found[order := int(section[1])] = 0
            yield f"\n\\{order}-grams:\n"
        elif order and line.lower() == "\\end\\":
            break
        elif order:
            found[order] += 1
            yield _entry(line, order, order < len(sizes), f"{path} line {number}")
    if not order:
        raise UsageError(f"{path} is no ARPA or KenLM model. To make one of a text: halfstep lm")
    for n in (n for n in sizes if found.get(n, 0) != sizes[n]):
        raise UsageError(
            f"{path} announces {sizes[n]:,} {n}-grams, but has {found.get(n, 0):,}. It may be cut "
            "short: copy it again."
        )
    yield "\n\\2-grams:\n" * (len(sizes) == 1) + "\n\\end\\\n"


def _entry(line: str, order: int, may_back_off: bool, where: str) -> str:
    chance, *rest = line.replace("\t", " ").split(" ")
    rest = [field for field in rest if field]
    try:
        if len(rest) - order not in (0, 1):
            raise ValueError
        backoff = f"\t{float(rest[order])}" if rest[order:] and may_back_off else ""
        return f"{min(max(float(chance), -99.0), 0.0)}\t{' '.join(rest[:order])}{backoff}\n"
    except ValueError:
        raise UsageError(
            f"{where} is not a log-probability, {order} word(s) and perhaps a back-off weight. "
            "Mend the line, or copy the file again."
        ) from None
