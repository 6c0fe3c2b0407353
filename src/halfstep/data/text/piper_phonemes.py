"""espeak-ng's phonemes as Piper makes them: in sentences, with the marks that end their clauses."""

import ctypes.util
import json
import os
import re
import shutil
import subprocess
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from halfstep.data.text import espeak, espeak_library
from halfstep.runtime.errors import UsageError

LIBRARY_VARIABLE = "HALFSTEP_ESPEAK_LIBRARY"


class _Ending(NamedTuple):
    """What follows a clause's phonemes."""

    written: str
    ends_sentence: bool


_MARKS = {
    _Ending(".", True): ".\u06d4\u0701\u0704\u1362\u166e\u1803\u1809\u2cf9\u2cfe\u2e33\u2e3c"
    "\ua4ff\ua60e\ua6f3\ufe12\ufe52\uff61",
    _Ending("?", True): "?\u037e\u061f\u0709\u1367\u1945\u2047\u2cfa\u2cfb\ua60f\ua6f7\ufe16\ufe56",
    _Ending("!", True): "!\u0703\u07f9\u1944\u203c\ufe15\ufe57",
    _Ending(", ", False): ",\u055d\u060c\u0702\u07f8\u0f14\u1363\u1802\u1808\u2e32\u2e34\u2e41"
    "\ua4fe\ua60d\ua6f5\ufe10\ufe11\ufe50\ufe51\uff64",
    _Ending(": ", False): ":\u0706\u0707\u1365\u1366\u1804\ua6f4\ufe13\ufe55",
    _Ending("; ", False): ";\u0387\u061b\u0708\u1364\u2013\u2014\u204f\u2e35\u2e3a\u2e3b\ua6f6"
    "\ufe14\ufe31\ufe32\ufe54",
    _Ending("", True): "\u0589\u0700\u0964\u0965\u0df4\u0f0d\u0f0e\u10fb\u1368\u2029\u3002\uff01"
    "\uff0e\uff1f",
    _Ending("", False): "\xa1\xbf\u1801\u2026\u3001\ufe19\uff0c\uff1a\uff1b",
}
"""The punctuation of each script, by what Piper was seen to make of it."""
_ENDINGS = {mark: ending for ending, marks in _MARKS.items() for mark in marks}
_ELLIPSIS = re.compile(r"\.{3,}")
_BLANK_LINE = re.compile(r"\n\s*\n")
_RAW_PHONEMES = re.compile(r"\[\[(.*?)\]\]")


def phonemize(texts: Sequence[str], voice: str) -> list[list[str]]:
    """Return each text's sentences in decomposed IPA. What is in [[brackets]] is IPA already."""
    # Plain text has the even indices.
    split_texts = [_RAW_PHONEMES.split(text) for text in texts]
    plain = sorted({part for parts in split_texts for part in parts[::2]})
    clauses = _read_clauses(plain, voice)
    sentences_of = {text: list(_sentences(own)) for text, own in zip(plain, clauses, strict=True)}
    return [_with_raw_phonemes(parts, sentences_of) for parts in split_texts]


def _with_raw_phonemes(parts: list[str], sentences_of: dict[str, list[str]]) -> list[str]:
    """Join a text's parts. Raw phonemes end no sentence, and keep the spaces around them."""
    sentences = list(sentences_of[parts[0]]) or [""]
    for before, raw, after in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
        space_before = " " if before.endswith(" ") else ""
        space_after = " " if after.startswith(" ") else ""
        first, *others = sentences_of[after] or [""]
        sentences[-1] += space_before + raw.strip() + space_after + first
        sentences += others
    return [sentence for sentence in sentences if sentence]


def _sentences(clauses: list[list[str]]) -> Iterator[str]:
    sentence = ""
    read_ahead = ""
    for number, (phonemes, read) in enumerate(clauses, start=1):
        text = read_ahead + read
        if number < len(clauses):
            read_ahead = text[-1:]
            text = text[:-1]
        ending = _ending(text)
        sentence += espeak.LANGUAGE_SWITCH.sub("", phonemes) + ending.written
        if sentence and (ending.ends_sentence or number == len(clauses)):
            yield unicodedata.normalize("NFD", sentence)
            sentence = ""


def _ending(clause: str) -> _Ending:
    """Find the mark at which espeak-ng ended a clause: the first of those that it ends with."""
    clause = _ELLIPSIS.sub("\u2026", clause)
    words = clause.rstrip()
    ending = _Ending("", False)
    while len(words) > 1 and words[-1] in _ENDINGS:  # one that opens a clause does not end it
        ending = _ENDINGS[words[-1]]
        words = words[:-1]
    if _BLANK_LINE.search(clause, len(words)):
        return _Ending("", True)
    return ending


def _read_clauses(texts: Sequence[str], voice: str) -> list[list[list[str]]]:
    """Return what ``espeak_library`` makes of each text."""
    command = [sys.executable, "-I", "-S", espeak_library.__file__, _library(), voice]
    lines = "".join(json.dumps(text) + "\n" for text in texts)
    process = subprocess.run(command, input=lines.encode(), capture_output=True, check=False)
    results = [json.loads(line) for line in process.stdout.splitlines() if line.startswith(b"[")]
    if process.returncode == espeak_library.NO_VOICE:
        raise UsageError(
            f"espeak-ng has no voice {voice!r}. Give --language one of 'espeak-ng --voices'."
        )
    if process.returncode == espeak_library.NO_LIBRARY:
        raise UsageError(
            "These phonemes need espeak-ng's library (apt install espeak-ng, or brew's). If it is "
            f"installed, give its path in {LIBRARY_VARIABLE}."
        )
    if len(results) < len(texts):
        raise UsageError(f"espeak-ng failed on {texts[len(results)][:80]!r}. Change that text.")
    return results


def _library() -> str:
    """Give the library that the user names, or the one of the ``espeak-ng`` on the path."""
    if os.environ.get(LIBRARY_VARIABLE):
        return os.environ[LIBRARY_VARIABLE]
    program = shutil.which("espeak-ng")
    if program:
        folder = Path(program).resolve().parent
        beside = [*folder.glob("libespeak-ng.dll"), *folder.parent.glob("lib/libespeak-ng.*")]
        for path in sorted(beside):
            if path.suffix not in (".a", ".la"):
                return str(path)
    return ctypes.util.find_library("espeak-ng") or "libespeak-ng.so.1"
