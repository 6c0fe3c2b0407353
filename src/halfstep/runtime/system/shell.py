"""Command lines, as the user's shell reads them."""

import glob
import re
import shlex
import sys
from collections.abc import Iterable


def command(*words: object) -> str:
    """Join the words into a command line that the user can paste."""
    texts = [str(word) for word in words]
    if sys.platform != "win32":
        return shlex.join(texts)
    return " ".join(_quote_for_windows(text) for text in texts)


def _quote_for_windows(text: str) -> str:
    # Its shells know only double quotes, and no backslash escapes.
    needs_no_quotes = re.fullmatch(r"[\w.:/\\-]+", text)
    return text if needs_no_quotes else f'"{text}"'


def expand_wildcards(arguments: Iterable[str]) -> list[str]:
    """Expand wildcards such as ``*.wav`` on Windows, whose shells leave that to each program."""
    if sys.platform != "win32":
        return list(arguments)
    words = []
    for argument in arguments:
        words.extend(_matching_files(argument) or [argument])
    return words


def _matching_files(argument: str) -> list[str]:
    if "*" not in argument and "?" not in argument:
        return []
    # No file name on Windows holds * or ?, but many hold brackets, so those are taken literally.
    pattern = argument.replace("[", "[[]")
    return sorted(glob.glob(pattern))  # noqa: PTH207
