"""Bringing a log that rank 0 has left behind in line with the step of a rank that outlives it."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

_SLACK_BYTES = 2**20


def repair(path: Path, own_lines: Sequence[bytes], step: int) -> None:
    """Cut off what rank 0 logged beyond ``step``, and add the lines that it did not get to.

    ``own_lines`` are the last that this rank would have written. Their timings are not rank 0's.
    """
    own_names = {_name_of(line) for line in own_lines}
    path.touch()
    with path.open("r+b") as file:
        tail_bytes = 2 * sum(map(len, own_lines)) + _SLACK_BYTES
        if file.seek(max(path.stat().st_size - tail_bytes, 0)):
            file.readline()  # which began earlier
        end = file.tell()
        logged = set()
        for line in file:
            name = _name_of(line)
            if not line.endswith(b"\n") or (name and name[0] > step and name not in own_names):
                break
            if name:
                logged.add(name)
            end += len(line)
        file.truncate(end)

        last_step = max((logged_step for logged_step, _ in logged), default=0)
        file.seek(0, os.SEEK_END)
        for line in own_lines:
            name = _name_of(line)
            if name and name[0] >= last_step and name not in logged:
                file.write(line)


def _name_of(line: bytes) -> tuple[int, str] | None:
    """Return a line's step with an event's kind or the first metric, which all ranks share."""
    try:
        fields = json.loads(line)
        return int(fields.pop("step")), str(fields.get("kind") or next(iter(fields), ""))
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
