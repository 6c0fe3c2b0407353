"""The run's ``teacher`` folder, by which it resumes offline, and the cache that fills it."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files

FOLDER = "teacher"
WEIGHTS = "weights.safetensors"
SPEECH = "speech.safetensors"
TEXTS = "texts.json"
VALIDATION_TEXTS = "validation_texts.json"
REPLAY_TEXTS = "replay_texts.json"
REPLAY_LANGUAGE = "replay_language.json"

_DIGEST_BYTES = 32


@dataclass
class TeacherFolder:
    """The files that a run has stored, and those that it is about to."""

    run: Path | None = None
    digests: dict[str, str] = field(default_factory=dict)
    """Each file's SHA-256, which ``model.json`` keeps."""
    new_files: dict[str, bytes] = field(default_factory=dict)
    """As entries of ``Recipe.files``."""

    def add(self, name: str, content: bytes) -> None:
        """Have the run write a file as it starts."""
        self.digests[name] = hashlib.sha256(content).hexdigest()
        self.new_files[f"{FOLDER}/{name}"] = content

    def read(self, name: str) -> bytes | None:
        """Give a stored file's content, or ``None`` if the run never had it."""
        if self.run is None or name not in self.digests:
            return None
        path = self.run / FOLDER / name
        try:
            content = path.read_bytes()
        except OSError as error:
            cause = str(error.strerror)
        else:
            if hashlib.sha256(content).hexdigest() == self.digests[name]:
                return content
            cause = "it is damaged"
        raise UsageError(
            f"The run trains with {path}, and cannot read it: {cause}. Restore it from a copy, or "
            f"start a new run with --from {self.run}."
        )


def read_cached(key: str) -> bytes | None:
    """Give what an earlier run or the main process has cached, if it is whole."""
    try:
        stored = _cache_path(key).read_bytes()
    except OSError:
        return None
    content = stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == stored[:_DIGEST_BYTES] else None


def write_cached(key: str, content: bytes) -> None:
    """Cache some content. A cache that cannot be written only costs time."""
    with suppress(OSError):
        files.write_atomically(_cache_path(key), hashlib.sha256(content).digest() + content)


def _cache_path(key: str) -> Path:
    return files.cache_dir() / "whisper" / key
