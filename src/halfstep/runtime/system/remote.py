"""Files on servers, through fsspec, and URLs in the ``Path`` objects that flags and runs hold.

``Path`` turns ``https://host`` into ``https:/host``. ``url_of`` undoes that.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system import extras

T = TypeVar("T")

HUB = "hf://datasets/"
RETRY_SECONDS: tuple[float, ...] = (0.5, 2, 8, 20)

_URL = re.compile(r"(?:[a-z]+::)*[a-z][a-z0-9]+:/")  # a Windows drive has one letter
_SINGLE_SLASH = re.compile(r"(^|::)([a-z][a-z0-9]+):/+")
_HUB_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(@[\w.%-]+)?(:[\w.+-]+)?")
_FILE_NAME = re.compile(r".*\.(csv|tsv|txt|jsonl?|gz|xlsx|scp|tar|tgz|parquet|arrow|wav|flac|mp3)")
_HUB_FILE = re.compile(r"(?P<name>[^/]+/[^/@]+)@(?P<revision>[^/]+)/(?P<file>.+)")
_VERSION_KEYS = ("ETag", "etag", "generation", "Last-Modified", "LastModified", "mtime")
_ABSENT_STATUSES = (401, 403, 404, 410)
_CONNECT_SECONDS = 30
_SILENT_SECONDS = 120

_file_systems: dict[int, Any] = {}
"""Never freed: a forked worker that freed its parent's would close the parent's connections."""


class Unreachable(UsageError):
    """A server does not answer, which says nothing about its files."""


def is_url(location: Path | str) -> bool:
    """Tell whether this starts with a protocol, such as ``https:`` or ``s3:``."""
    return _URL.match(location.as_posix() if isinstance(location, Path) else location) is not None


def url_of(location: Path | str) -> str:
    """Give a URL as it was typed, and a local path as it is."""
    if not is_url(location):
        return str(location)
    text = location.as_posix() if isinstance(location, Path) else location
    return _SINGLE_SLASH.sub(r"\1\2://", text).replace("file://", "file:///", 1)


def is_hub_name(path: Path) -> bool:
    """Tell whether this reads as ``owner/name``, and no folder here is named after that owner."""
    match = _HUB_NAME.fullmatch(path.as_posix())
    if match is None or _FILE_NAME.fullmatch(match[2].lower()):
        return False
    return not os.path.lexists(match[1])


def resolved(path: Path) -> Path:
    """Give data's location so that it means the same from any working folder."""
    return path if is_url(path) or is_hub_name(path) else path.resolve()


def stamp_of(location: str) -> str:
    """Give ``SIZE-HASH``, which changes with a local or remote file, or raise ``OSError``."""
    if not is_url(location):
        status = Path(location).stat()
        return _stamp(status.st_size, status.st_mtime_ns)
    info = _ask(location, lambda file_system, path: file_system.info(path))
    if info.get("size") is None:
        raise OSError("its server does not say how large it is")
    return _stamp(info["size"], next((info[key] for key in _VERSION_KEYS if key in info), ""))


def size_in(stamp: str) -> int:
    """Give the bytes of the file that has this stamp."""
    return int(stamp.partition("-")[0])


def read(url: str, start: int, end: int) -> bytes:
    """Fetch a range of bytes. A server that knows no ranges sends the whole file instead."""
    data: bytes = _ask(url, lambda file_system, path: file_system.cat_file(path, start, end))
    return data


def names_below(url: str, depth: int) -> list[str]:
    """List a folder's files, relative to it. A web server must have index pages for that."""

    def find(file_system: Any, path: str) -> list[str]:
        prefix = path.rstrip("/") + "/"
        found = file_system.find(prefix, maxdepth=depth, on_error="raise")
        names = [name.removeprefix(prefix) for name in found if name.startswith(prefix)]
        return list(map(unquote, names)) if url.startswith("http") else names

    return sorted(_ask(url, find))


def hub_listing(name: str, revision: str | None) -> tuple[str, list[str]]:
    """Give the commit of a data set on the Hugging Face hub, and its files."""
    hub = _hub()
    try:
        info = hub.HfApi().dataset_info(name, revision=revision, timeout=_CONNECT_SECONDS)
    except Exception as error:  # its classes depend on the HTTP library that this version uses
        raise OSError(first_line(error)) from error
    return info.sha, sorted(file.rfilename for file in info.siblings or ())


def cause_of(error: OSError) -> str:
    """Say why a file could not be opened."""
    if isinstance(error, FileNotFoundError):
        return "it does not exist"
    return f"it cannot be read ({error.strerror or first_line(error)})"


def _stamp(size: int, version: object) -> str:
    return f"{size}-{hashlib.sha256(str(version).encode()).hexdigest()[:8]}"


def _hub() -> Any:
    return extras.require("huggingface_hub", "A data set on the hub", "huggingface_hub")


def _ask(url: str, request: Callable[[Any, str], T]) -> T:
    """Make a request, and repeat it while the server fails.

    Raises:
        OSError: The file is missing, or may not be read.
        Unreachable: The server kept failing.
    """
    file_system, path = _open(url)
    waits = list(RETRY_SECONDS)
    while True:
        try:
            return request(file_system, path)
        except Exception as error:  # each protocol's library has its own
            # fsspec calls every failure of a HEAD request a missing file.
            is_wrapped = isinstance(error, FileNotFoundError) and url.startswith(("http", HUB))
            cause = (error.__cause__ or error) if is_wrapped else error
            status = getattr(cause, "status", None)
            if status in (401, 403):
                raise PermissionError(f"the server refuses access, with status {status}") from None
            if status in _ABSENT_STATUSES or isinstance(cause, FileNotFoundError):
                raise FileNotFoundError(url) from None
            if isinstance(cause, PermissionError | IsADirectoryError):
                raise cause from None
            if not waits:
                raise Unreachable(
                    f"Cannot fetch {url_of(url)} ({first_line(cause)}). Run the same "
                    "command again when its server answers."
                ) from None
        time.sleep(waits.pop(0))


def _open(location: str) -> tuple[Any, str]:
    """Give this process's file system for a URL, and the path in it."""
    url = url_of(location)
    fsspec = extras.require("fsspec", "Remote data", "fsspec")
    settings: dict[str, Any] = {}
    hub_file = _HUB_FILE.fullmatch(url.removeprefix(HUB)) if url.startswith(HUB) else None
    if hub_file:  # plain downloads, since the hub limits the calls that its own file system makes
        hub = _hub()
        name, revision, file = hub_file.groups()
        url = hub.hf_hub_url(name, file, repo_type="dataset", revision=revision)
        settings["headers"] = hub.utils.build_hf_headers()
    if url.startswith(("http://", "https://")):
        aiohttp = extras.require("aiohttp", "Data on a web server", "aiohttp")
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENT_SECONDS)
        settings["client_kwargs"] = {"timeout": timeout, "trust_env": True}
    try:
        file_system, path = fsspec.core.url_to_fs(url, **settings)
    except (ImportError, ValueError) as error:
        raise UsageError(f"fsspec cannot open {url}: {first_line(error)}.") from None
    _file_systems[id(file_system)] = file_system
    return file_system, path
