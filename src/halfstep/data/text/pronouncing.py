"""Phonemes, from a pronouncing dictionary or from espeak-ng."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from halfstep.data.text.textfile import read_lines
from halfstep.runtime.errors import UsageError

_PUNCTUATION = r"(\s*[,.:;!?¿¡。、()\"]+\s*)"
_PHRASES_A_CALL = 500


def entries(path: Path, encoding: str | None = None) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The words and phones of lines such as ``WORD(2)  W ER1 D``, without Kaldi's or MFA's odds."""
    for line in read_lines(path, encoding):
        line = re.sub(r'(^|\t)"([^\t]*)"(?=\t|$)', r"\1\2", line)  # as a spreadsheet quotes cells
        word, *rest = re.sub(r"\s#.*", "", line).split() or [""]
        if rest and not line.startswith((";;;", "#")):
            phones = tuple(part for part in rest if not re.fullmatch(r"[\d.]+", part))
            yield re.sub(r"\(\d+\)$", "", word), phones


def read_dictionary(path: Path, encoding: str | None = None) -> dict[str, str]:
    """Each word's first pronunciation."""
    found: dict[str, str] = {}
    for word, phones in entries(path, encoding):
        found.setdefault(word.lower(), " ".join(phones))
    if not found:
        raise UsageError(f"{path} is no pronouncing dictionary. A line is a word and its phones.")
    return found


def espeak(texts: Sequence[str], voice: str) -> list[str]:
    """The texts in IPA, with their punctuation kept."""
    if (program := shutil.which("espeak-ng")) is None:
        raise UsageError("These phonemes need espeak-ng (apt install espeak-ng, or brew's).")
    parts = [re.split(_PUNCTUATION, text) for text in texts]
    phrases = sorted({phrase for pieces in parts for phrase in pieces[::2] if phrase.strip()})

    def spoken(some: Sequence[str]) -> list[str]:
        given = "".join(f"{phrase.replace('[', ' ')}\n" for phrase in some).encode(errors="replace")
        command = [program, "-q", "-b", "1", "--ipa", "-v", voice]
        done = subprocess.run(command, input=given, capture_output=True, check=False)
        if done.returncode:
            raise UsageError(f"espeak-ng has no voice '{voice}'. Give --language one that it has.")
        lines = re.sub(r"\([\w-]+\)", "", done.stdout.decode(errors="replace")).splitlines()
        if len(some) == 1:
            return [" ".join(" ".join(lines).split())]
        if len(lines) == len(some) and all(map(str.strip, lines)):
            return list(map(str.strip, lines))
        return spoken(some[: len(some) // 2]) + spoken(some[len(some) // 2 :])  # it broke a line

    calls = [phrases[at : at + _PHRASES_A_CALL] for at in range(0, len(phrases), _PHRASES_A_CALL)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        said = dict(
            zip(phrases, (p for call in pool.map(spoken, calls) for p in call), strict=True)
        )
    return ["".join(said.get(piece, piece) for piece in pieces) for pieces in parts]
