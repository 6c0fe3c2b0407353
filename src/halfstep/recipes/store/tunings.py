"""``decoding.json``: the search's tuned weights, by model and by language model."""

import dataclasses
import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from halfstep.data.corpus.utterance import Utterance
from halfstep.decoding.beam import Weights
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files
from halfstep.runtime.system.console import is_first_process

FILE, FORMAT = "decoding.json", 1

Key = tuple[str, str]


@dataclass(frozen=True)
class Tuning:
    model: str
    files: str
    """Digests, as ``key`` gives them."""
    weights: Weights
    by_request: bool
    """On ``--valid``. It stands beside the one on the run's own development set, which wins."""
    on: list[str]
    """The marks of the utterances that it was tuned on."""


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _sample(path: Path) -> bytes:
    """Enough of a file to tell it from others, though it may have gigabytes."""
    with path.open("rb") as file:
        return f"{path.stat().st_size} ".encode() + file.read(1 << 22)


def key(model: nn.Module, paths: Iterable[Path | None]) -> Key:
    starts = (p.detach().flatten()[:256].float().cpu().numpy() for p in model.parameters())
    return _digest(x.tobytes() for x in starts), _digest(_sample(p) if p else b"" for p in paths)


def mark(utterance: Utterance) -> str:
    """The same wherever its corpus is moved, and whichever list names it."""
    audio = utterance.audio
    return _digest([f"{audio.path.name} {audio.start} {utterance.text}".encode(errors="replace")])


def _places(home: Path | None, model: str) -> list[Path]:
    """The cache stands in for a folder that cannot be written, and for the hub."""
    return [*([home / FILE] if home else []), files.cache_dir() / "decoding" / f"{model}.json"]


def _read(path: Path) -> list[Tuning]:
    if not path.exists():
        return []
    document = files.read_json(path)
    files.require_format(path, document.get("format"), FORMAT)
    try:
        return [Tuning(**e | {"weights": Weights(**e["weights"])}) for e in document["tuned"]]
    except (KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}). Remove it, to tune again.") from None


def read(home: Path | None, wanted: Key) -> list[Tuning]:
    """The newest first."""
    return [found for place in _places(home, wanted[0]) for found in _read(place)]


def save(home: Path | None, new: Tuning) -> None:
    def identity(tuning: Tuning) -> tuple[str, str, bool]:
        return tuning.model, tuning.files, tuning.by_request

    for place in _places(home, new.model) if is_first_process() else ():
        kept = [new, *(old for old in _read(place) if identity(old) != identity(new))]
        document = {"format": FORMAT, "tuned": list(map(dataclasses.asdict, kept))}
        with suppress(OSError):
            files.write_atomically(place, files.json_bytes(document))
            return
