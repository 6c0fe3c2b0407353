"""Progress and notices, on standard error, from the first process only."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def write_any_text() -> None:
    """Let a process that halfstep owns print a transcript in any language.

    Windows gives files and pipes a code page, which lacks most letters, so those get UTF-8. A
    terminal, or whoever sets PYTHONIOENCODING, keeps its encoding and gets escapes for the rest.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            is_chosen = stream.isatty() or "PYTHONIOENCODING" in os.environ
            encoding = stream.encoding if is_chosen else "utf-8"
            # A file's name may not be text, and must reach the next program as it is.
            keeps_bytes = stream is sys.stdout and encoding == "utf-8"
            errors = "surrogateescape" if keeps_bytes else "backslashreplace"
            stream.reconfigure(encoding=encoding, errors=errors)


def say(message: str) -> None:
    if is_first_process():
        print(message, file=sys.stderr, flush=True)


def is_interactive() -> bool:
    return is_first_process() and sys.stderr.isatty()


def track(items: Iterable[T], total: int, description: str) -> Iterator[T]:
    """The items, under a progress bar if there is a terminal to draw it on."""
    if not is_interactive():
        return iter(items)
    from rich import console, progress

    screen = console.Console(stderr=True)
    return iter(progress.track(items, description, total, console=screen, transient=True))


def table(rows: Iterable[Iterable[str]]) -> str:
    """A Markdown table, aligned for a terminal. The first row is the header."""
    cells = [list(row) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
