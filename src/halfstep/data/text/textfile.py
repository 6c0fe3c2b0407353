"""Reading text files as people save them: with any line ending, in any encoding, or gzipped."""

import gzip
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

MAX_BYTES = 2 << 30

_CHUNK_BYTES = 1 << 24
_MAX_POOLED_BYTES = 1 << 20
_MAX_TRANSCRIPT_BYTES = 1 << 20


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """Return the lines of a file, without their endings. See ``decode`` for ``encoding``."""
    raw = _read_bytes(path)
    codec = choose_encoding(raw, path, encoding)
    text, bad_line = _decode_as(raw, codec)
    del raw  # a list may take gigabytes
    lines = _split_lines(text, path)  # first, so that binary data gets its refusal alone
    if bad_line is not None:
        say_undecodable(path, bad_line, codec)
    return lines


def decode(raw: bytes, path: Path | str, encoding: str | None = None) -> str:
    """Turn the bytes of the file ``path`` into text.

    ``encoding`` replaces the guess for a file that is not UTF-8 and has no byte-order mark. Bytes
    that cannot be decoded become ``UNDECODABLE``, and the first line that has some is named.
    """
    codec = choose_encoding(raw, path, encoding)
    text, bad_line = _decode_as(raw, codec)
    if bad_line is not None:
        say_undecodable(path, bad_line, codec)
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
        self._has_named_bad_bytes = False

    def read_lines(self, path: Path) -> list[str]:
        """Return the lines of one of the files, as the function ``read_lines`` does."""
        raw = _read_bytes(path)
        codec = choose_encoding(raw, path) if is_unicode(raw) else self._legacy_codec
        text, bad_line = _decode_as(raw, codec)
        lines = _split_lines(text, path)
        if bad_line is not None and not self._has_named_bad_bytes:
            say_undecodable(path, bad_line, codec)
            self._has_named_bad_bytes = True
        return lines

    def read_transcript(self, path: Path) -> str:
        """Return one of the files as a single line, or raise ``UsageError``."""
        if path.is_file() and path.stat().st_size > _MAX_TRANSCRIPT_BYTES:
            raise UsageError(f"{path} is over the limit of 1 MiB for a transcript.")
        text = " ".join(line.strip() for line in self.read_lines(path) if line.strip())
        if UNDECODABLE in text:
            raise UsageError(f"{path} has bytes that are not text in its encoding.")
        return text

    @cached_property
    def _legacy_codec(self) -> str:
        """The codec of the files that are not Unicode, guessed from their pooled content."""
        if self._encoding is not None:
            return self._encoding
        pool = bytearray()
        for path in self._paths:
            with suppress(UsageError):  # it is named when its own turn comes
                raw = _read_bytes(path)
                if not is_unicode(raw):
                    pool += raw
            if len(pool) > _MAX_POOLED_BYTES:
                break
        return choose_encoding(bytes(pool), f"The text in {self._folder}")


def require_size(path: Path, size: int) -> None:
    """Raise ``UsageError`` if a list of ``size`` bytes is too large to hold in memory."""
    if size > MAX_BYTES:
        raise UsageError(
            f"{path} is over the limit of {MAX_BYTES >> 30} GiB for a list. Split it, and give all "
            "the parts."
        )


def _read_bytes(path: Path) -> bytes:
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


def _decode_as(raw: bytes, codec: str) -> tuple[str, int | None]:
    """Return the text, and the number of the first line with undecodable bytes if there is one."""
    try:
        return raw.decode(codec), None
    except UnicodeDecodeError:
        text = raw.decode(codec, errors="replace")
        before = _with_unix_newlines(text.partition(UNDECODABLE)[0])
        return text, before.count("\n") + 1


def _split_lines(text: str, path: Path) -> list[str]:
    text = text.rstrip(PADDING.decode())
    tolerated_nuls = max(len(text) // 1000, 2)
    if text.count("\0") > tolerated_nuls:
        raise UsageError(f"{path} is not a text file. Save the list as CSV, in UTF-8.")
    text = text.replace("\ufeff", "").replace("\0", UNDECODABLE)
    # Not splitlines(), which also breaks at characters that may occur inside a transcript.
    return _with_unix_newlines(text).split("\n")


def _with_unix_newlines(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
