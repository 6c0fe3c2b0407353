"""A bundle: one folder of tensor files and a ``state.json``, written whole or not at all.

Checkpoints, the best weights and saved bad batches are all bundles. ``state.json`` holds the
SHA-256 of each tensor file, and of itself.

A sharded run saves a tensor file in parts, one for each rank, and ``read`` joins them. A tensor
that is in several parts has some of its rows in each.
"""

import errno
import hashlib
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from halfstep.checkpoint.codec import Tensors
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system.files import json_bytes, rename, require_format, sync

FORMAT = 2
_PLAIN_FORMAT = 1
"""That of a bundle which is whole in itself and not in parts, so that every release reads it."""
STATE_FILE = "state.json"
FROZEN = "frozen"
"""A run's bundle of frozen weights, and the key under which another lists those it leaves out."""
EMA = "ema"
"""The stem of a checkpoint's moving average of the trained weights, if its run has one."""

# The suffixes of the hidden folders beside a bundle.
_PARTIAL = ".partial"  # is being written or removed
_REPLACED = ".old"  # holds the previous bundle until the new one has taken its name

_PART_STEM = re.compile(r"(?P<stem>.+)\.rank-(?P<rank>\d+)")

_READ_AND_WRITE_BITS = 0o666


class DamagedError(Exception):
    """A file of the bundle is missing, or is not as it was written."""


class MissingBase(UsageError):
    """The frozen weights that a bundle has left out are missing or damaged.

    It is no ``DamagedError``, since the bundle itself is sound, and an earlier one is no better.
    """

    def __init__(self, folder: Path, base_folder: Path, cause: str, hashes: dict[str, str]) -> None:
        super().__init__(
            f"{folder} needs the frozen weights in {base_folder}, but {cause}. They are saved once "
            f"for the whole run: copy the run's '{FROZEN}' folder there."
        )
        self.hashes = hashes


@dataclass
class Bundle:
    """The content of a bundle, in memory."""

    state: dict[str, Any]
    """Anything that JSON can hold."""
    tensors: dict[str, Tensors]
    """By file stem: ``tensors["model"]`` is ``model.safetensors``."""


def write(folder: Path, bundle: Bundle) -> None:
    """Write the bundle beside ``folder``, flush it, then rename it to ``folder``.

    On failure it raises ``OSError``, and leaves what was there before and nothing else.
    """
    discard_partial(folder)
    partial = partial_folder(folder)
    try:
        partial.mkdir(parents=True)
        commit(folder, bundle.state, write_tensor_files(partial, bundle.tensors))
    finally:
        discard_partial(folder)


def partial_folder(folder: Path) -> Path:
    """Return the hidden folder in which a bundle's files are written."""
    return _hidden_sibling(folder, _PARTIAL)


def discard_partial(folder: Path) -> None:
    """Delete what has been written of a bundle that was never committed."""
    shutil.rmtree(partial_folder(folder), ignore_errors=True)


def part_stem(stem: str, rank: int) -> str:
    """Return the stem of one rank's part of a tensor file."""
    return f"{stem}.rank-{rank}"


def write_tensor_files(partial: Path, tensors: dict[str, Tensors]) -> dict[str, str]:
    """Write and flush tensor files by their stems, and return their checksums by name."""
    checksums = {}
    for stem, content in tensors.items():
        path = partial / f"{stem}.safetensors"
        try:
            save_file(content, path)
        except SafetensorError as error:
            raise OSError(first_line(error)) from None
        path.chmod(partial.stat().st_mode & _READ_AND_WRITE_BITS)  # safetensors ignores the umask
        checksums[path.name] = _file_checksum(path)
        sync(path)
    return checksums


def commit(folder: Path, state: dict[str, Any], checksums: dict[str, str]) -> None:
    """Add ``state.json`` to the tensor files in the partial folder, and give that its name."""
    partial = partial_folder(folder)
    replaced = _hidden_sibling(folder, _REPLACED)
    is_in_parts = any(_PART_STEM.fullmatch(Path(name).stem) for name in checksums)
    file_format = FORMAT if is_in_parts or FROZEN in state else _PLAIN_FORMAT
    document = {"format": file_format, "files": checksums, "state": state}
    document["sha256"] = _document_checksum(document)
    try:
        (partial / STATE_FILE).write_bytes(json_bytes(document))
        sync(partial / STATE_FILE)
        sync(partial)
        if folder.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            rename(folder, replaced)
        rename(partial, folder)
        sync(folder.parent)
    finally:
        _clean_up(replaced)


def remove(folder: Path) -> None:
    """Delete a bundle."""
    # Renamed first, so that a kill cannot leave half a bundle under a proper name.
    hidden = rename(folder, _hidden_sibling(folder, _PARTIAL))
    shutil.rmtree(hidden, ignore_errors=True)


def recover(parent: Path) -> None:
    """Undo the writes and finish the removals that a kill cut short in ``parent``."""
    for hidden in parent.glob(".*"):
        if hidden.is_dir() and hidden.suffix in (_PARTIAL, _REPLACED):
            _clean_up(hidden)


def _hidden_sibling(folder: Path, suffix: str) -> Path:
    return folder.with_name(f".{folder.name}{suffix}")


def _clean_up(hidden: Path) -> None:
    """Delete a hidden folder, or put it back if it holds a bundle whose replacement never came."""
    folder = hidden.with_name(hidden.stem.removeprefix("."))
    if hidden.suffix == _REPLACED and hidden.exists() and not folder.exists():
        rename(hidden, folder)
    shutil.rmtree(hidden, ignore_errors=True)


def read(folder: Path, only: tuple[str, ...] | None = None) -> Bundle:
    """Read the bundle, with all of its tensor files or ``only`` those with the given stems.

    It raises ``DamagedError`` if something that it reads is missing or fails its checksum, and
    ``MissingBase`` if that is the run's frozen weights.

    Whoever reads only ``"model"`` is to use the model and not to resume its training, and gets the
    moving average of the weights if there is one.
    """
    is_for_use = only == ("model",)
    try:
        document = _read_state_file(folder)
        parts: dict[str, dict[int, Tensors]] = {}
        for name, checksum in document["files"].items():
            path = folder / Path(name).name  # never outside the folder
            match = _PART_STEM.fullmatch(path.stem)
            stem = match["stem"] if match else path.stem
            if only is None or stem in only or (is_for_use and stem == EMA):
                rank = int(match["rank"]) if match else 0
                parts.setdefault(stem, {})[rank] = _map_tensor_file(path, checksum)
        tensors = {stem: _joined(by_rank) for stem, by_rank in parts.items()}
    except OSError as error:
        if error.errno == errno.EIO:
            raise DamagedError("the disk cannot read it") from None
        raise UsageError(f"Cannot read {folder}: {error.strerror or error}.") from None
    if "model" in tensors and FROZEN in document["state"]:
        tensors["model"] |= _frozen_weights(folder, document["state"].pop(FROZEN))
    if is_for_use and EMA in tensors:
        tensors["model"] |= tensors.pop(EMA)
    return Bundle(document["state"], tensors)


def _frozen_weights(folder: Path, hashes: dict[str, str]) -> Tensors:
    """Read the weights that a bundle has left out."""
    base_folder = _base_folder_of(folder)
    if not base_folder.exists():
        raise MissingBase(folder, base_folder, "that folder is missing", hashes)
    try:
        if FROZEN in _read_state_file(base_folder)["state"]:
            raise DamagedError("it holds another kind of bundle")
        base = read(base_folder)
    except DamagedError as damage:
        raise MissingBase(folder, base_folder, str(damage), hashes) from None
    if not hashes.items() <= base.state.get("hashes", {}).items():
        raise DamagedError(f"the frozen weights in {base_folder} are another run's")
    return {name: base.tensors["model"][name] for name in hashes}


def _base_folder_of(folder: Path) -> Path:
    """Find the frozen weights of a bundle, which is two levels down in a run folder.

    A link such as ``latest`` may lead to the bundle, and ``checkpoints`` may be a link itself.
    """
    spellings = (Path(os.path.normpath(folder.absolute())), folder.resolve())
    candidates = [spelling.parent.parent / FROZEN for spelling in spellings]
    if folder.is_symlink():
        candidates.reverse()
    return next((candidate for candidate in candidates if candidate.exists()), candidates[0])


def _read_state_file(folder: Path) -> dict[str, Any]:
    try:
        document = json.loads((folder / STATE_FILE).read_bytes())
    except FileNotFoundError:
        raise DamagedError(f"{STATE_FILE} is missing") from None
    except ValueError:
        raise DamagedError(f"{STATE_FILE} is cut short or garbled") from None
    if not isinstance(document, dict) or "format" not in document:
        raise DamagedError(f"{STATE_FILE} names no format")
    # The format comes first, since a later one may take its checksum in another way.
    if isinstance(document["format"], int):
        require_format(folder, document["format"], FORMAT)
    if document.get("sha256") != _document_checksum(document):
        raise DamagedError(f"{STATE_FILE} fails its checksum")
    return document


def _map_tensor_file(path: Path, checksum: str) -> Tensors:
    if not path.is_file():
        raise DamagedError(f"{path.name} is missing")
    if _file_checksum(path) != checksum:
        raise DamagedError(f"{path.name} fails its checksum")
    return load_file(path)


def _joined(parts: dict[int, Tensors]) -> Tensors:
    """Join each tensor's rows, by rank. It copies, as the files may be pruned while in use."""
    rows: dict[str, list[torch.Tensor]] = {}
    for rank in sorted(parts):
        for key, tensor in parts[rank].items():
            rows.setdefault(key, []).append(tensor)
    return {key: torch.cat(own) if len(own) > 1 else own[0].clone() for key, own in rows.items()}


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _document_checksum(document: dict[str, Any]) -> str:
    """Hash the content of ``state.json``, apart from its layout and its own checksum."""
    content = {key: value for key, value in document.items() if key != "sha256"}
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()
