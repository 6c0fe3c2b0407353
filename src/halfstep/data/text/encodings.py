"""Choosing the encoding of a user's text.

A file that is UTF-8 or has a byte-order mark is read as such. Any other is read in the encoding
that ``--encoding`` names, or else in the one that chardet guesses, which is announced.
"""

import codecs
import re
from pathlib import Path

from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import warn

UNDECODABLE = "\ufffd"
"""Replaces the bytes that are not text in the chosen encoding."""

PADDING = b"\0\x1a"
"""What a crash or an old DOS program leaves at the end of a file."""

# Hardly anyone has these, and a short list in Windows-1252 would be taken for them.
_RARE_LATIN = ("iso8859-3", "iso8859-4", "iso8859-10", "iso8859-14", "iso8859-16")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)

# Left out of what chardet sees: it scores 16 KB, and a list's first accent may come later.
_ASCII_FILLER = re.compile(rb"(?<=[\0-\x7f]{32})[\0-\x7f]{64}(?=[\0-\x7f]{32})")
# ISO-2022 spells other scripts in ASCII's bytes, after an escape that names their character set.
_ISO_2022 = re.compile(rb"\x1b\$[()]?[@-Z]")
_ISO_2022_KOREAN = b"\x1b$)C"
_WORD = re.compile(r'[^\s,;|"\0]{1,30}')


def require_text_encoding(encoding: str | None) -> None:
    """Raise ``UsageError`` unless ``encoding`` is ``None`` or names a text encoding."""
    if encoding is None:
        return
    try:
        b"\xff\xfe\xfd\xfc".decode(encoding, errors="replace")
    except (LookupError, ValueError):
        raise UsageError(
            f"--encoding '{encoding}' is not a text encoding that Python knows. Give one such as "
            "utf-8, cp1252, cp1251, shift_jis or gbk."
        ) from None


def choose_encoding(raw: bytes, name: Path | str, encoding: str | None = None) -> str:
    """Return the codec in which to read ``raw``, and announce it under ``name`` if it is a guess.

    ``encoding`` is the value of ``--encoding``. It does not apply to Unicode files, because one
    command may read a legacy list together with, say, a UTF-8 lexicon.
    """
    require_text_encoding(encoding)
    if is_utf8(raw):
        return "utf-8-sig"
    if raw.startswith(_BYTE_ORDER_MARKS):
        return _detect(raw[:4])
    if encoding is not None:
        return encoding
    sample = raw.rstrip(PADDING)
    if not _is_iso_2022(sample):
        sample = _ASCII_FILLER.sub(b"", sample)
    guess = _detect(sample)
    if guess not in ("ascii", "utf-8"):
        _announce_guess(sample, name, guess)
    return guess


def is_unicode(raw: bytes) -> bool:
    """Tell whether ``raw`` is UTF-8 or has a byte-order mark, and so needs no guess and no flag."""
    return raw.startswith(_BYTE_ORDER_MARKS) or is_utf8(raw)


def is_utf8(raw: bytes) -> bool:
    """Tell whether ``raw`` is UTF-8, perhaps with a few stray bytes.

    chardet cannot be asked this: it rules UTF-8 out for one stray byte, and every accent of the
    file would then be misread. UTF-16 is often valid UTF-8, so its NULs count as stray.
    """
    raw = raw.rstrip(PADDING)
    if raw.isascii():
        return b"\0" not in raw and not _is_iso_2022(raw)
    text = raw.decode("utf-8", errors="replace")
    invalid = text.count(UNDECODABLE) - raw.count(UNDECODABLE.encode())
    stray = invalid + text.count("\0")
    if not stray:
        return True
    non_ascii = len(text) - len(text.encode("ascii", errors="ignore"))
    return non_ascii - invalid > 2 * stray


def say_undecodable(name: Path | str, line_number: int, codec: str) -> None:
    """Name the first line of a file that has bytes which ``codec`` cannot decode."""
    warn(
        f"{name} has bytes that are not text in {codec.upper().removesuffix('-SIG')}, first in "
        f"line {line_number}. Fix them, or name the file's encoding with --encoding."
    )


def _is_iso_2022(raw: bytes) -> bool:
    return b"\x1b" in raw and raw.isascii() and _ISO_2022.search(raw) is not None


def _detect(raw: bytes) -> str:
    """Return chardet's choice. Binary data counts as UTF-8, whose readers then refuse it."""
    import chardet

    if _is_iso_2022(raw):
        if _ISO_2022_KOREAN in raw:
            return "iso2022_kr"
        raw = raw[raw.index(b"\x1b$") :]  # chardet looks only at a file's start

    rare = chardet.EncodingEra.MAINFRAME | chardet.EncodingEra.LEGACY_REGIONAL
    result = chardet.detect(
        raw, encoding_era=~rare, exclude_encodings=_RARE_LATIN, prefer_superset=True
    )
    return result["encoding"] or "utf-8"


def _announce_guess(raw: bytes, name: Path | str, codec: str) -> None:
    """Print the guess, with the word in which a wrong guess would show most."""
    text = raw[: 1 << 16].decode(codec, errors="ignore")
    words = _WORD.findall(text)
    sample = max(words, key=lambda word: len({c for c in word if not c.isascii()}), default="")
    warn(
        f"{name} is not UTF-8; reading it as {codec}. Check that '{sample}' is "
        "right, and if it is not, name the encoding with --encoding."
    )
