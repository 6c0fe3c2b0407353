"""Reads a log of JSON lines that grows, and that a resume or a rollback may truncate."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Generic, Protocol, TypeVar

Line = dict[str, Any]
"""One line of a log, parsed."""

_CHUNK_BYTES = 2 * 2**20
_TAIL_BYTES = 4096


class Digest(Protocol):
    """Whatever keeps the gist of a log, which may be too long to keep whole."""

    def add_lines(self, lines: list[Line]) -> None:
        """Take in the log's next lines."""


DigestT = TypeVar("DigestT", bound=Digest)


class Follower(Generic[DigestT]):
    """Feeds each whole line to a digest once, and starts a new digest if the past has changed."""

    def __init__(self, path: Path, new_digest: Callable[[], DigestT]) -> None:
        self._path = path
        self._new_digest = new_digest
        self._start_over()

    def read(self) -> DigestT:
        """Read the lines that are new, and return the digest. A missing log counts as empty."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            if not self._is_unchanged(file):
                self._start_over()
            file.seek(self._bytes_read)
            while lines := file.readlines(_CHUNK_BYTES):
                if not lines[-1].endswith(b"\n"):
                    # The rest of this line may arrive at any moment, and is not a line by itself.
                    self._consume(lines[:-1])
                    break
                self._consume(lines)
        return self._digest

    def _start_over(self) -> None:
        self._digest = self._new_digest()
        self._bytes_read = 0
        self._tail = b""

    def _is_unchanged(self, file: BinaryIO) -> bool:
        """Check that the last bytes that were read are still in their place.

        The size cannot tell: the log may have been truncated and have grown again since.
        """
        file.seek(self._bytes_read - len(self._tail))
        return file.read(len(self._tail)) == self._tail

    def _consume(self, lines: list[bytes]) -> None:
        self._digest.add_lines(_parse(lines))
        content = b"".join(lines)
        self._bytes_read += len(content)
        self._tail = (self._tail + content)[-_TAIL_BYTES:]


def _parse(lines: list[bytes]) -> list[Line]:
    """Return the lines that are JSON objects, and skip the others."""
    try:
        # One call for them all is faster than a call for each.
        values = json.loads(b"[" + b",".join(lines) + b"]")
    except ValueError:
        values = []
        for line in lines:
            with suppress(ValueError):
                values.append(json.loads(line))
    return [value for value in values if isinstance(value, dict)]
