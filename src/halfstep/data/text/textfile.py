"""Text files as people save them: any line ending, a byte-order mark, UTF-16 or a code page."""

import codecs
import gzip
import zlib
from pathlib import Path

from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

MAX_BYTES = 2 << 30

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
UNDECODABLE = "\ufffd"


def read_lines(path: Path) -> list[str]:
    """The file's lines. Stray bytes in a UTF-8 file become ``UNDECODABLE``."""
    try:
        require_size(path, path.stat().st_size)
        text = decode(_unzipped(path) if path.suffix == ".gz" else path.read_bytes(), path)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is cut short or damaged ({error}). Copy it again.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    text = text.rstrip("\0\x1a")
    if text.count("\0") > max(len(text) // 1000, 2):
        raise UsageError(f"{path} is not a text file. Save the list as CSV, in UTF-8.")
    # Not splitlines(), which also breaks at characters that may stand inside a transcript.
    text = text.replace("\ufeff", "").replace("\0", UNDECODABLE)
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").split("\n")


def require_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(
            f"{path} is over the limit of {MAX_BYTES >> 30} GiB for a list. Split it, and give all "
            "the parts."
        )


def _unzipped(path: Path) -> bytes:
    content = bytearray()
    with gzip.open(path) as file:
        while part := file.read(1 << 24):
            content += part
            require_size(path, len(content))
    return bytes(content)


def decode(raw: bytes, path: Path | str) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return raw.decode(encoding, errors="replace")
    even, odd = raw[0:400:2].count(0), raw[1:400:2].count(0)
    if max(even, odd) > len(raw[:400]) / 8 and min(even, odd) < max(even, odd) / 4:
        say(f"{path} has no byte-order mark; reading it as UTF-16.")
        return raw.decode("utf-16-be" if even > odd else "utf-16-le", errors="replace")
    text = raw.decode("utf-8", errors="replace")
    bad = text.count(UNDECODABLE) - raw.count(UNDECODABLE.encode())
    if not bad or b"\0" in raw or sum(c > "\x7f" for c in text) > 3 * bad:
        return text
    # Western text has a few accents among plain letters. Other code pages cannot be told apart.
    western = raw.decode("cp1252", errors="replace")
    words = [word for word in western.split() if not word.isascii()]
    foreign = [w for w in words if any(min(w[i : i + 4]) > "\x7f" for i in range(len(w) - 3))]
    if len(foreign) > len(words) / 5:
        raise UsageError(
            f"{path} is not UTF-8, and its code page cannot be told from its content. "
            'Save it as UTF-8 (in Excel, "CSV UTF-8").'
        )
    say(f"{path} is not UTF-8; reading it as Windows-1252. Check that '{words[0]}' is right.")
    return western
