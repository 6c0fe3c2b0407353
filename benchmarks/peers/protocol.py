"""A child's side of a race's protocol: a line of JSON for each request, and one for each answer.

``race_processes.py`` is the parent's side. This imports neither halfstep nor torch.
"""

import functools
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

WANTS_TO_BE_ALONE = {"wants": "to be alone"}


@functools.cache
def connect() -> TextIO:
    """Keep standard output for the answers. Whatever else is printed goes to standard error."""
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return channel


def next_request() -> dict:
    """Wait for a request, and end the process if the race is over."""
    line = sys.stdin.readline()
    if not line:
        sys.exit()
    return json.loads(line)


def answer(**fields: object) -> None:
    """Answer the last request."""
    print(json.dumps(fields), file=connect(), flush=True)


@contextmanager
def alone() -> Iterator[None]:
    """Have all other processes of all races paused, for a timing that decides something."""
    answer(**WANTS_TO_BE_ALONE)
    next_request()
    try:
        yield
    finally:
        answer()
