"""Phonemes from espeak-ng."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from halfstep.runtime.errors import UsageError

# A mark between digits stays in its number, which espeak-ng reads.
_PUNCTUATION = re.compile(r"(\s*(?!(?<=\d)[,.:]\d)[,.:;!?¿¡。、()\"]+\s*)")
LANGUAGE_SWITCH = re.compile(r"\([\w-]+\)")
_PHRASES_PER_CALL = 500


def phonemize(texts: Sequence[str], voice: str) -> list[str]:
    """Return the texts in IPA, with their punctuation kept."""
    program = shutil.which("espeak-ng")
    if program is None:
        raise UsageError("These phonemes need espeak-ng (apt install espeak-ng, or brew's).")
    # Phrases have the even indices, and punctuation the odd ones.
    split_texts = [_PUNCTUATION.split(text) for text in texts]
    phrases = sorted({phrase for parts in split_texts for phrase in parts[::2] if phrase.strip()})

    starts = range(0, len(phrases), _PHRASES_PER_CALL)
    batches = [phrases[start : start + _PHRASES_PER_CALL] for start in starts]
    ipa: dict[str, str] = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(functools.partial(_run, program, voice), batches)
        for batch, result in zip(batches, results, strict=True):
            ipa.update(zip(batch, result, strict=True))
    return ["".join(ipa.get(part, part) for part in parts) for parts in split_texts]


def _run(program: str, voice: str, phrases: Sequence[str]) -> list[str]:
    """Return one line of IPA for each phrase."""
    text = "".join(f"{phrase}\n" for phrase in phrases)
    text = text.replace("[", " ")  # espeak-ng reads [[...]] as phoneme codes
    command = [program, "-q", "-b", "1", "--ipa", "-v", voice]
    process = subprocess.run(
        command, input=text.encode(errors="replace"), capture_output=True, check=False
    )
    if process.returncode:
        raise UsageError(f"espeak-ng has no voice '{voice}'. Give --language one that it has.")
    output = LANGUAGE_SWITCH.sub("", process.stdout.decode(errors="replace"))
    if len(phrases) == 1:
        return [" ".join(output.split())]
    lines = [line.strip() for line in output.splitlines()]
    if len(lines) == len(phrases) and all(lines):
        return lines
    # It broke or dropped a line, so the lines cannot be paired with the phrases. Narrow it down.
    half = len(phrases) // 2
    return _run(program, voice, phrases[:half]) + _run(program, voice, phrases[half:])
