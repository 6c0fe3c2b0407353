"""``decoding.json``: the beam search's tuned weights, by model and by language model."""

import dataclasses
import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import nn

from halfstep.data.corpus.records import Utterance
from halfstep.decoding.beam import Weights
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files
from halfstep.runtime.system.console import is_main_process

FILE = "decoding.json"
FORMAT = 1

# A digest takes only the start of each parameter and of each file, which may have gigabytes.
_SAMPLED_VALUES = 256
_SAMPLED_BYTES = 1 << 22
_DIGEST_LENGTH = 16


class Key(NamedTuple):
    """Digests of what a search's best weights depend on."""

    model: str
    files: str
    """Of the language models and the lexicon."""


@dataclass(frozen=True)
class Tuning:
    """One entry of the file."""

    model: str
    files: str
    """These two are its ``Key``."""
    weights: Weights
    by_request: bool
    """Whether it was tuned on ``--valid``. One on the run's own development set is kept too."""
    on: list[str]
    """The ``utterance_digest`` of each utterance that it was tuned on."""

    def replaces(self, other: "Tuning") -> bool:
        """Tell whether saving this entry removes the other."""
        has_same_key = self.model == other.model and self.files == other.files
        return has_same_key and self.by_request == other.by_request


def key_of(model: nn.Module, paths: Iterable[Path | None]) -> Key:
    """Digest a model's weights and a search's files. ``None`` is a file that was not given."""
    weight_samples = []
    for parameter in model.parameters():
        values = parameter.detach().flatten()[:_SAMPLED_VALUES]
        weight_samples.append(values.float().cpu().numpy().tobytes())
    file_samples = [_size_and_start(path) if path else b"" for path in paths]
    return Key(model=_digest(weight_samples), files=_digest(file_samples))


def utterance_digest(utterance: Utterance) -> str:
    """Identify an utterance, wherever its corpus is moved and whichever list names it."""
    identity = f"{utterance.audio.path.name} {utterance.audio.start} {utterance.text}"
    return _digest([identity.encode(errors="replace")])


def read(home: Path | None, key: Key) -> list[Tuning]:
    """Give a run's entries, and those cached for the key's model. Each file's newest are first."""
    return [tuning for path in _paths(home, key.model) for tuning in _read_file(path)]


def preferred(tunings: Sequence[Tuning]) -> Tuning | None:
    """Pick the first that was tuned on the run's own development set, or else the first of all."""
    return min(tunings, key=lambda tuning: tuning.by_request, default=None)


def save(home: Path | None, new: Tuning) -> None:
    """Add an entry to the run's file, or to the cache's if that cannot be written."""
    if not is_main_process():
        return
    for path in _paths(home, new.model):
        kept = [old for old in _read_file(path) if not new.replaces(old)]
        entries = [dataclasses.asdict(tuning) for tuning in (new, *kept)]
        with suppress(OSError):
            files.write_atomically(path, files.json_bytes({"format": FORMAT, "tuned": entries}))
            return


def _paths(home: Path | None, model_digest: str) -> list[Path]:
    """Give the run's file, then the cache's, which serves read-only runs and models on the hub."""
    in_cache = files.cache_dir() / "decoding" / f"{model_digest}.json"
    return [home / FILE, in_cache] if home else [in_cache]


def _read_file(path: Path) -> list[Tuning]:
    if not path.exists():
        return []
    document = files.read_json(path)
    files.require_format(path, document.get("format"), FORMAT)
    tunings = []
    try:
        for entry in document["tuned"]:
            entry["weights"] = Weights(**entry["weights"])
            tunings.append(Tuning(**entry))
    except (KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}). Remove it, to tune again.") from None
    return tunings


def _size_and_start(path: Path) -> bytes:
    with path.open("rb") as file:
        return f"{path.stat().st_size} ".encode() + file.read(_SAMPLED_BYTES)


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:_DIGEST_LENGTH]
