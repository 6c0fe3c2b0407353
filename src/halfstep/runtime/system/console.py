"""Progress and notices, on standard error, from the main process only."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

NOTE = "note"
"""The kind of a line that is not a warning."""

# Those that a terminal obeys, and those that reorder or break a line.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


class Notice(NamedTuple):
    """A line that was printed, with the kind and the details that it has as a run's event."""

    kind: str
    message: str
    details: dict[str, Any]


_listeners: list[Callable[[Notice], None]] = []
_mutings: list[None] = []
_printed_lines: list[set[str]] = []
"""For each block of ``without_repeats``, what has been printed in it."""


def is_main_process() -> bool:
    """Return whether this is rank 0 or the only process. It works before the job is joined."""
    return os.environ.get("RANK", "0") == "0"


def configure_output_encoding() -> None:
    """Set up standard output and error so that a transcript in any language can be printed.

    Call it only in a process that halfstep owns. Windows gives files and pipes a code page, which
    lacks most letters, so those get UTF-8. A terminal, or whoever sets PYTHONIOENCODING, keeps its
    encoding and gets escapes for the rest.
    """
    for stream in (sys.stdout, sys.stderr):
        if not isinstance(stream, io.TextIOWrapper):
            continue
        keeps_encoding = stream.isatty() or "PYTHONIOENCODING" in os.environ
        encoding = stream.encoding if keeps_encoding else "utf-8"
        # A file's name may not be text, and must reach the next program as it is.
        keeps_bytes = stream is sys.stdout and encoding == "utf-8"
        errors = "surrogateescape" if keeps_bytes else "backslashreplace"
        stream.reconfigure(encoding=encoding, errors=errors)


def printable(text: object) -> str:
    """Spell out the control characters in a user's text or file name, line breaks included."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(message: str) -> None:
    """Print a line on standard error, if this is the main process. It stays one line of text."""
    _print(Notice(NOTE, message, {}))


def warn(message: str, kind: str = "warning", **details: Any) -> None:
    """Say that something may be wrong. During a run it is also an event, and in the verdict."""
    _print(Notice(kind, message, details))


def print_aside(line: str) -> None:
    """Print a line on standard error, if anyone still reads that.

    Ctrl-C ends a ``tee`` too, and a terminal may hang up. Neither must fail the run.
    """
    if sys.stderr is not None:
        with suppress(OSError):
            print(line, file=sys.stderr, flush=True)


def _print(notice: Notice) -> None:
    if not is_main_process() or _mutings:
        return
    line = printable(notice.message)
    if not any(line in lines for lines in _printed_lines):
        print_aside(line)
    for lines in _printed_lines:
        lines.add(line)
    for listener in _listeners:
        listener(notice._replace(message=line))


@contextmanager
def listening(listener: Callable[[Notice], None]) -> Iterator[None]:
    """Give the listener every line that is said inside the block, warnings included."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def muted() -> Iterator[None]:
    """Inside the block, nothing is printed and no listener hears."""
    _mutings.append(None)
    try:
        yield
    finally:
        _mutings.pop()


@contextmanager
def without_repeats() -> Iterator[None]:
    """Inside the block, print each line once only. Listeners still hear it each time."""
    _printed_lines.append(set())
    try:
        yield
    finally:
        _printed_lines.pop()


def is_interactive() -> bool:
    """Return whether this process has a terminal to draw progress bars on."""
    return is_main_process() and sys.stderr is not None and sys.stderr.isatty()


def track(items: Iterable[T], total: int, description: str) -> Iterator[T]:
    """Iterate over the items, under a progress bar if there is a terminal to draw it on."""
    if not is_interactive():
        return iter(items)
    from rich import console, progress

    terminal = console.Console(stderr=True)
    return iter(progress.track(items, description, total, console=terminal, transient=True))


def table(rows: Iterable[Iterable[str]]) -> str:
    """Format a Markdown table, aligned for a terminal. The first row is the header."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(len(cell) for cell in column) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = []
    for row in cells:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append(f"| {' | '.join(padded)} |")
    return "\n".join(lines)
