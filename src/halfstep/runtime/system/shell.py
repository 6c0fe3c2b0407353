"""Command lines, as the user's shell reads them."""

import glob
import re
import shlex
import sys
from collections.abc import Iterable


def command(*words: object) -> str:
    """A line to paste. Windows' shells know only double quotes, and no backslash escapes."""
    texts = list(map(str, words))
    if sys.platform != "win32":
        return shlex.join(texts)
    return " ".join(text if re.fullmatch(r"[\w.:/\\-]+", text) else f'"{text}"' for text in texts)


def expanded(arguments: Iterable[str]) -> list[str]:
    """The arguments with ``*.wav`` and its like filled in, which Windows leaves to each program."""
    if sys.platform != "win32":
        return list(arguments)
    return [name for word in arguments for name in _matches(word) or [word]]


def _matches(word: str) -> list[str]:
    # No name there holds * or ?, but many hold brackets.
    pattern = word.replace("[", "[[]")
    return sorted(glob.glob(pattern)) if re.search("[*?]", word) else []  # noqa: PTH207
