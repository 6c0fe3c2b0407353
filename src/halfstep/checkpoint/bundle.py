"""One folder of tensor files and a ``state.json``, written whole or not at all."""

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


class Damaged(Exception):
    """A file of the bundle is missing, or is not as it was written."""


@dataclass
class Bundle:
    state: dict[str, Any]
    tensors: dict[str, Tensors]
    """By file stem: ``tensors["model"]`` is ``model.safetensors``."""


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _document_digest(document: dict[str, Any]) -> str:
    content = {key: value for key, value in document.items() if key != "sha256"}
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def write(folder: Path, bundle: Bundle) -> None:
    """Write beside ``folder``, flush, then rename. Raises ``OSError`` and leaves nothing behind."""
    partial, replaced = (folder.with_name(f".{folder.name}.{end}") for end in ("partial", "old"))
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        files = {}
        for stem, tensors in bundle.tensors.items():
            path = partial / f"{stem}.safetensors"
            save_file(tensors, path)
            path.chmod(partial.stat().st_mode & 0o666)  # safetensors ignores the umask
            files[path.name] = _file_digest(path)
        document = {"format": FORMAT, "files": files, "state": bundle.state}
        document["sha256"] = _document_digest(document)
        (partial / STATE_FILE).write_bytes(json_bytes(document))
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
        _tidy(partial)
        _tidy(replaced)


def _tidy(leftover: Path) -> None:
    target = leftover.with_name(leftover.stem.removeprefix("."))
    if leftover.suffix == ".old" and leftover.exists() and not target.exists():
        rename(leftover, target)
    shutil.rmtree(leftover, ignore_errors=True)


def recover(parent: Path) -> None:
    """Undo the writes and finish the removals that a kill cut short in ``parent``."""
    for leftover in parent.glob(".*"):
        if leftover.is_dir() and leftover.suffix in (".partial", ".old"):
            _tidy(leftover)


def remove(folder: Path) -> None:
    """Rename first, so that a kill cannot leave half a bundle under a proper name."""
    shutil.rmtree(rename(folder, folder.with_name(f".{folder.name}.partial")), ignore_errors=True)


def read(folder: Path, only: tuple[str, ...] | None = None) -> Bundle:
    """The bundle, or ``only`` some of its tensor files, after checking what is read."""
    try:
        return _read(folder, only)
    except OSError as error:
        if error.errno == errno.EIO:
            raise Damaged("the disk cannot read it") from None
        raise UsageError(f"Cannot read {folder}: {error.strerror or error}.") from None


def _read(folder: Path, only: tuple[str, ...] | None) -> Bundle:
    try:
        document = json.loads((folder / STATE_FILE).read_bytes())
    except FileNotFoundError:
        raise Damaged(f"{STATE_FILE} is missing") from None
    except ValueError:
        raise Damaged(f"{STATE_FILE} is cut short or garbled") from None
    if not isinstance(document, dict) or "format" not in document:
        raise Damaged(f"{STATE_FILE} names no format")
    # The format comes first, since a later one may take its checksum in another way.
    if isinstance(document["format"], int):
        require_format(folder, document["format"], FORMAT)
    if document.get("sha256") != _document_digest(document):
        raise Damaged(f"{STATE_FILE} fails its checksum")
    tensors = {}
    for name, digest in document["files"].items():
        path = folder / Path(name).name
        if only is None or path.stem in only:
            if not path.is_file():
                raise Damaged(f"{name} is missing")
            if _file_digest(path) != digest:
                raise Damaged(f"{name} fails its checksum")
            # Copies, because the loaded tensors map a file that is due to be pruned.
            tensors[path.stem] = {key: value.clone() for key, value in load_file(path).items()}
    return Bundle(document["state"], tensors)
