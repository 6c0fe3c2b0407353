"""Telling which files exist from their folders' listings, since a million questions are slow."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property

_QUESTIONS_BEFORE_LISTING = 50
"""A short list may lie in a huge folder, which is then not worth listing."""


class _Listing:
    """The names of the files in one folder."""

    def __init__(self, names: set[str]) -> None:
        self.names = names

    def may_have(self, name: str) -> bool:
        """Tell whether a file has about that name, with or without an extension after it."""
        return _folded(name) in self._folded_names

    @cached_property
    def _folded_names(self) -> set[str]:
        names = set(map(_folded, self.names))
        return names | {name.rpartition(".")[0] for name in names}


def _folded(name: str) -> str:
    """Drop the differences that some file systems ignore."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


class Listings:
    """Answers as the file system would, and lists each folder that is asked about often."""

    def __init__(self) -> None:
        self._questions: Counter[str] = Counter()
        self._listings: dict[str, _Listing | None] = {}

    def is_listed(self, path: str) -> bool:
        """Tell whether a listing that is at hand already has ``path``."""
        folder, slash, name = path.rpartition("/")
        listing = self._listings.get(folder + slash)
        return listing is not None and name in listing.names

    def is_file(self, path: str) -> bool:
        """Tell whether ``path``, which has a forward slash before its name, is a file."""
        folder, slash, name = path.rpartition("/")
        listing = self._listing_of(folder + slash)
        if listing is not None and name in listing.names:
            return True
        if listing is not None and not listing.may_have(name):
            return False
        return os.path.isfile(path)  # noqa: PTH113

    def may_have(self, stem: str) -> bool:
        """Tell whether it is worth looking for ``stem`` with each extension."""
        folder, slash, name = stem.rpartition("/")
        listing = self._listing_of(folder + slash)
        if listing is None:
            return os.path.isdir(folder + slash or ".")  # noqa: PTH112
        return listing.may_have(name)

    def _listing_of(self, folder: str) -> _Listing | None:
        if folder not in self._listings:
            self._questions[folder] += 1
            if self._questions[folder] < _QUESTIONS_BEFORE_LISTING:
                return None
            self._listings[folder] = _list(folder or ".")
        return self._listings[folder]


def _list(folder: str) -> _Listing | None:
    try:
        with os.scandir(folder) as entries:
            return _Listing({entry.name for entry in entries if entry.is_file()})
    except (FileNotFoundError, NotADirectoryError):
        return _Listing(set())
    except (OSError, ValueError):  # its files may be readable all the same
        return None


_shared: ContextVar[Listings | None] = ContextVar("listings", default=None)


def current() -> Listings:
    """Give the listings of the corpus that is being read, or else new ones."""
    return _shared.get() or Listings()


@contextmanager
def shared() -> Iterator[None]:
    """Inside the block, list no folder twice."""
    token = _shared.set(Listings())
    try:
        yield
    finally:
        _shared.reset(token)
