"""Knowing a file or a folder by its content, wherever it has been moved."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_BLOCK_BYTES = 1 << 16
_BLOCKS = 1024
_LIST_SUFFIXES = ("", ".csv", ".tsv", ".txt", ".json", ".jsonl", ".gz", ".xlsx", ".scp")


def digest(paths: Iterable[Path], blocks: int = _BLOCKS) -> str:
    """Hash files by their content alone. Of a large one, its size and evenly spread blocks do."""
    digests = []
    for path in paths:
        with suppress(OSError), path.open("rb") as file:  # whoever uses the file names its fault
            size = path.stat().st_size
            hashed = hashlib.sha256(str(size).encode())
            for start in range(0, size, max(size // blocks, _BLOCK_BYTES)):
                file.seek(start)
                hashed.update(file.read(_BLOCK_BYTES))
            digests.append(hashed.digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def digest_of_path(path: Path) -> str:
    """Hash a file, a model's folder by its weights, or another folder by the lists right in it."""
    if not path.is_dir():
        return digest([path] if path.is_file() else [])
    # A run's other files change whenever a report is made or a search is tuned.
    places = ("", "best/", "checkpoints/*/")
    names = ("*model*.safetensors", "*model*.bin")
    weights = [file for place in places for name in names for file in path.glob(place + name)]
    lists = [file for file in path.glob("[!.]*") if file.suffix in _LIST_SUFFIXES]
    return digest(weights or filter(Path.is_file, lists))
