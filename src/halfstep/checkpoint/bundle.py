"""A bundle: one folder of tensor files and a ``state.json``, written whole or not at all.

Checkpoints, the best weights and saved bad batches are all bundles. ``state.json`` holds the
SHA-256 of each tensor file, and of itself.
"""

import errno
import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from halfstep.checkpoint.codec import Tensors
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system.files import json_bytes, rename, require_format, sync

FORMAT = 1
STATE_FILE = "state.json"

# The suffixes of the hidden folders beside a bundle.
_PARTIAL = ".partial"  # is being written or removed
_REPLACED = ".old"  # holds the previous bundle until the new one has taken its name

_READ_AND_WRITE_BITS = 0o666


class DamagedError(Exception):
    """A file of the bundle is missing, or is not as it was written."""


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
    partial = _hidden_sibling(folder, _PARTIAL)
    replaced = _hidden_sibling(folder, _REPLACED)
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        _write_files(partial, bundle)
        for path in (*partial.iterdir(), partial):
            sync(path)
        if folder.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            rename(folder, replaced)
        rename(partial, folder)
        sync(folder.parent)
    except SafetensorError as error:
        raise OSError(first_line(error)) from None
    finally:
        _clean_up(partial)
        _clean_up(replaced)


def _write_files(folder: Path, bundle: Bundle) -> None:
    checksums = {}
    for stem, tensors in bundle.tensors.items():
        path = folder / f"{stem}.safetensors"
        save_file(tensors, path)
        path.chmod(folder.stat().st_mode & _READ_AND_WRITE_BITS)  # safetensors ignores the umask
        checksums[path.name] = _file_checksum(path)
    document = {"format": FORMAT, "files": checksums, "state": bundle.state}
    document["sha256"] = _document_checksum(document)
    (folder / STATE_FILE).write_bytes(json_bytes(document))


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

    It raises ``DamagedError`` if something that it reads is missing or fails its checksum.
    """
    try:
        document = _read_state_file(folder)
        tensors = {}
        for name, checksum in document["files"].items():
            path = folder / Path(name).name  # never outside the folder
            if only is None or path.stem in only:
                tensors[path.stem] = _read_tensor_file(path, checksum)
    except OSError as error:
        if error.errno == errno.EIO:
            raise DamagedError("the disk cannot read it") from None
        raise UsageError(f"Cannot read {folder}: {error.strerror or error}.") from None
    return Bundle(document["state"], tensors)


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


def _read_tensor_file(path: Path, checksum: str) -> Tensors:
    if not path.is_file():
        raise DamagedError(f"{path.name} is missing")
    if _file_checksum(path) != checksum:
        raise DamagedError(f"{path.name} fails its checksum")
    # Copies, because the loaded tensors map a file that is due to be pruned.
    return {key: tensor.clone() for key, tensor in load_file(path).items()}


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _document_checksum(document: dict[str, Any]) -> str:
    """Hash the content of ``state.json``, apart from its layout and its own checksum."""
    content = {key: value for key, value in document.items() if key != "sha256"}
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()
