"""The keys of the feature cache, which change whenever the audio or the settings may have."""

import functools
import hashlib
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from halfstep.data.audio import members
from halfstep.data.audio.source import Source
from halfstep.data.features.extraction import Extractor
from halfstep.runtime import distributed
from halfstep.runtime.system import remote

Keys = NDArray[np.bytes_]
"""``(files, speeds)``. NumPy drops a key's trailing zero bytes when one is taken out by itself."""

KEY_BYTES = 16

_VERSION = 2


def prefix_of(settings: Extractor) -> str:
    """Give the start of the names of the shards that hold features with these settings."""
    return hashlib.sha256(f"{_VERSION} {settings}".encode()).hexdigest()[:12]


def of_all(sources: Sequence[Source], speeds: Sequence[float], run: bytes) -> Keys:
    """Give the key of each source at each speed. ``run`` comes from ``commands_run``."""
    joined = bytearray()
    for source in sources:
        identity = _identity(source, run)
        for speed in speeds:
            joined += hashlib.blake2b(identity + b" %f" % speed, digest_size=KEY_BYTES).digest()
    return np.frombuffer(joined, f"S{KEY_BYTES}").reshape(len(sources), len(speeds))


def commands_run() -> bytes:
    """Name one running of a corpus's commands, whose output may change at any time.

    The ranks of a job that is building its recipe get the same name, and so share the results.
    """
    return distributed.current().block_id or uuid.uuid4().bytes


@functools.lru_cache(maxsize=1 << 16)  # a cached clip must not cost a request at each read
def _remote_stamp(url: Path) -> str:
    try:
        return remote.stamp_of(remote.url_of(url))
    except OSError:
        return ""


def _identity(source: Source, run: bytes) -> bytes:
    """Return bytes that change whenever the source's audio may have changed."""
    if members.member_at(source.path):  # whose path has its shard's stamp
        return ascii(source).encode()
    if remote.is_url(source.path):
        return ascii((source, _remote_stamp(source.path))).encode()
    try:
        status = source.path.stat()
        absolute = replace(source, path=source.path.absolute())
    except (OSError, ValueError):
        return ascii(source).encode()  # decoding will name the cause
    if source.command:
        return ascii(absolute).encode() + run
    stamp = f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return ascii((absolute, stamp)).encode()
