"""Timings on the disk, for a later run of the same model on the same hardware."""

import hashlib
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from halfstep.report.analysis.thresholds import MIN_SPEEDUP
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files

_MAX_AGE_SECONDS = 7 * 24 * 3600
"""A busy neighbour can make a timing steady and wrong, so none is believed for ever."""


def path_for(facts: object) -> Path:
    """Return the file of the timings that were made under these circumstances."""
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
    return files.cache_dir() / "trials" / f"{key}.json"


def read(path: Path, names: Iterable[str]) -> dict[str, float] | None:
    """Return the seconds of each variant, or ``None`` if they are missing, damaged or old."""
    with suppress(OSError, UsageError, KeyError, TypeError, ValueError):
        if time.time() - path.stat().st_mtime < _MAX_AGE_SECONDS:
            saved = files.read_json(path)
            return {name: float(saved[name]) for name in names}
    return None


def write_if_clear(
    path: Path, seconds: Mapping[str, float], samples: Mapping[str, Sequence[float]]
) -> None:
    """Store the variants' seconds, unless timing them again might well rank them otherwise."""
    leader = min(seconds, key=lambda name: seconds[name])
    for own_samples in samples.values():
        pairs = zip(own_samples, samples[leader], strict=False)
        ratios = [own / leading for own, leading in pairs]
        is_always_slower = min(ratios) > MIN_SPEEDUP
        is_steady = max(ratios) < min(ratios) * MIN_SPEEDUP
        if not (is_always_slower or is_steady):
            return
    with suppress(OSError):
        files.write_atomically(path, files.json_bytes(dict(seconds)))
