"""Reading a log of JSON lines that grows, and that a resume or a rollback may cut back."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

Line = dict[str, Any]

_CHUNK_BYTES = 2 << 20
_REMEMBERED_BYTES = 4096


class Digest(Protocol):
    def take(self, lines: list[Line]) -> None: ...


D = TypeVar("D", bound=Digest)


class Follower(Generic[D]):
    """Feeds each whole line to a digest once, and starts a new digest if the past has changed."""

    def __init__(self, path: Path, new_digest: Callable[[], D]) -> None:
        self._path, self._new_digest = path, new_digest
        self._forget()

    def _forget(self) -> None:
        self._digest, self._offset, self._last = self._new_digest(), 0, b""

    def read(self) -> D:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            # The size cannot tell: the log may have been cut back and have grown again since.
            file.seek(self._offset - len(self._last))
            if file.read(len(self._last)) != self._last:
                self._forget()
                file.seek(0)
            while lines := file.readlines(_CHUNK_BYTES):
                is_torn = not lines[-1].endswith(b"\n")
                whole = lines[:-1] if is_torn else lines
                self._digest.take(_parse(whole))
                content = b"".join(whole)
                self._offset += len(content)
                self._last = (self._last + content)[-_REMEMBERED_BYTES:]
                if is_torn:  # its rest may arrive at any moment, and is not a line by itself
                    break
        return self._digest


def _parse(lines: list[bytes]) -> list[Line]:
    """The objects among the lines. One call for them all is faster than a call for each."""
    try:
        found = json.loads(b"[" + b",".join(lines) + b"]")
    except ValueError:
        found = []
        for line in lines:
            with suppress(ValueError):
                found.append(json.loads(line))
    return [line for line in found if isinstance(line, dict)]
