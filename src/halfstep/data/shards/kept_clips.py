"""Whether the clips that are read from shards are kept. The engine imports this without audio."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_keeping: ContextVar[bool] = ContextVar("keeping", default=False)


@contextmanager
def keeping() -> Iterator[None]:
    """Keep a copy of the clips that are read in the block, so that the next start needs no shard.

    It is for measurements on the longest and the shortest clips, which may lie anywhere.
    """
    token = _is_keeping.set(True)
    try:
        yield
    finally:
        _is_keeping.reset(token)


def is_keeping() -> bool:
    """Tell whether this is inside ``keeping``."""
    return _is_keeping.get()
