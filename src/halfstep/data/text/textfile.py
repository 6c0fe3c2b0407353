"""Reading text files as people save them: with any line ending, in any encoding, or gzipped."""

import gzip
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from halfstep.data.text.encodings import (
    PADDING,
    UNDECODABLE,
    choose_encoding,
    is_unicode,
    require_text_encoding,
    say_undecodable,
)
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import witnesses

MAX_BYTES = 2 << 30

_CHUNK_BYTES = 1 << 24
_MAX_POOLED_BYTES = 1 << 20
_MAX_TRANSCRIPT_BYTES = 1 << 20
_TIMED_LABEL = re.compile(r"\d[\d.]*\s+\d[\d.]*\s+[^\d\s]")  # as Audacity and HTK write them
_TIMIT_SAMPLES = re.compile(r"\A0 \d{4,} (?=\D)")  # a clip's first and last


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """Return the lines of a file, without their endings. See ``decode`` for ``encoding``."""
    # Not splitlines(), which also breaks at characters that may occur inside a transcript.
    return decode(_read_bytes(path), path, encoding).split("\n")


def decode(raw: bytes, path: Path | str, encoding: str | None = None) -> str:
    """Turn the bytes of the file ``path`` into text with Unix line endings.

    ``encoding`` replaces the guess for a file that is not UTF-8 and has no byte-order mark. Bytes
    that cannot be decoded become ``UNDECODABLE``, and the first line that has some is named.
    """
    codec = choose_encoding(raw, path, encoding)
    text = _as_text(raw, codec, path)
    if UNDECODABLE in text:
        say_undecodable(path, text.count("\n", 0, text.index(UNDECODABLE)) + 1, codec)
    return text


class TranscriptFiles:
    """Reads the many small text files of one corpus, with one guess of an encoding for them all.

    One short transcript is too little evidence, and a notice for each would flood the terminal.
    """

    def __init__(self, paths: Sequence[Path], folder: Path, encoding: str | None = None) -> None:
        require_text_encoding(encoding)
        self._paths = paths
        self._folder = folder
        self._encoding = encoding

    def read_lines(self, path: Path) -> list[str]:
        """Return the lines of one of the files, as the function ``read_lines`` does."""
        raw = _read_bytes(path)
        return decode(raw, path, self._codec_for(raw)).split("\n")

    def read_transcript(self, path: Path) -> str:
        """Return one of the files as a single line, or raise ``UsageError``."""
        if path.is_file() and path.stat().st_size > _MAX_TRANSCRIPT_BYTES:
            raise UsageError(f"{path} is over the limit of 1 MiB for a transcript.")
        raw = _read_bytes(path)
        text = _as_text(raw, choose_encoding(raw, path, self._codec_for(raw)), path)
        if UNDECODABLE in text:
            raise UsageError(f"{path} has bytes that are not text in its encoding.")
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        if len(lines) > 1 and all(map(_TIMED_LABEL.match, lines)):
            raise UsageError(
                f"{path} holds labels with times, not a transcript. Give a list with the columns "
                "path, start, end and text."
            )
        return _TIMIT_SAMPLES.sub("", " ".join(lines))

    def _codec_for(self, raw: bytes) -> str | None:
        return None if is_unicode(raw) else self._legacy_codec

    @cached_property
    def _legacy_codec(self) -> str:
        """The codec of the files that are not Unicode, guessed from their pooled content."""
        pool = bytearray()
        for path in self._paths:
            with suppress(UsageError):  # it is named when its own turn comes
                raw = _read_bytes(path)
                if not is_unicode(raw):
                    pool += raw
            if len(pool) > _MAX_POOLED_BYTES:
                break
        return choose_encoding(bytes(pool), f"The text in {self._folder}", self._encoding)


def require_size(path: Path, size: int) -> None:
    """Raise ``UsageError`` if a list of ``size`` bytes is too large to hold in memory."""
    if size > MAX_BYTES:
        raise UsageError(
            f"{path} is over the limit of {MAX_BYTES >> 30} GiB for a list. Split it, and give all "
            "the parts."
        )


def _read_bytes(path: Path) -> bytes:
    witnesses.note(path, "content")
    try:
        require_size(path, path.stat().st_size)
        return _read_gzip(path) if path.suffix == ".gz" else path.read_bytes()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is cut short or damaged ({error}). Copy it again.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _read_gzip(path: Path) -> bytes:
    content = bytearray()
    with gzip.open(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            content += chunk
            require_size(path, len(content))
    return bytes(content)


def _as_text(raw: bytes, codec: str, path: Path | str) -> str:
    text = raw.decode(codec, errors="replace").rstrip(PADDING.decode())
    tolerated_nuls = max(len(text) // 1000, 2)
    if text.count("\0") > tolerated_nuls:
        raise UsageError(f"{path} is not a text file. Save it as plain text or CSV, in UTF-8.")
    text = text.replace("\ufeff", "").replace("\0", UNDECODABLE)
    return re.sub("\r\r?\n|\r", "\n", text) if "\r" in text else text
