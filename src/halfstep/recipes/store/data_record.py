"""``data_read.json``: how a run read its data and what it found, to be compared on a resume."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from halfstep.data.corpus.reading import Reading
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import content, files

FORMAT = 1
FILE = "data_read.json"


@dataclass(frozen=True, kw_only=True)
class SetRecord:
    """What is known of the training set or the validation set."""

    utterances: int | None = None
    digests: dict[str, str] = field(default_factory=dict)
    """By field, such as ``transcripts``."""
    readings: list[Reading] = field(default_factory=list)
    trusts_durations: bool = False
    """Whether its lengths are those that its corpus lists, and not those of a scan."""

    @classmethod
    def of_paths(cls, paths: Sequence[Path]) -> Self:
        """Record lists or folders that a user's recipe reads by itself."""
        return cls(digests={"files": " ".join(map(content.digest_of_path, paths))})

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Invert ``asdict``."""
        readings = [Reading(**reading) for reading in fields["readings"]]
        return cls(
            utterances=fields["utterances"],
            digests=dict(fields["digests"]),
            readings=readings,
            trusts_durations=bool(fields.get("trusts_durations")),
        )

    @property
    def choices(self) -> str:
        """The columns that its lists were read by, or else its layouts."""
        return " and ".join(dict.fromkeys(reading.choice for reading in self.readings))

    def difference_from(self, saved: "SetRecord") -> str | None:
        """Say what has changed since ``saved``, if anything has."""
        if self.trusts_durations != saved.trusts_durations:
            return f"it was read with --durations {'trust' if saved.trusts_durations else 'scan'}"
        fields = [name for name, own in self.digests.items() if saved.digests.get(name, own) != own]
        if not fields:
            return None
        if "utterances" in fields:  # and so does all else
            fields = ["utterances"]
        parts = [f"its {' and '.join(fields)} differ"]
        if self.utterances is not None:
            parts.insert(0, f"{saved.utterances} examples then, {self.utterances} now")
        if self.choices != saved.choices:
            parts.append(f"it was read as {saved.choices}, and now as {self.choices}")
        return "; ".join(parts)


@dataclass(frozen=True, kw_only=True)
class DataRecord:
    """The content of the file."""

    training: SetRecord = field(default_factory=SetRecord)
    validation: SetRecord = field(default_factory=SetRecord)

    @property
    def readings(self) -> list[Reading]:
        """Those of both sets. A list that holds both has one."""
        own = self.training.readings
        return own + [reading for reading in self.validation.readings if reading not in own]

    def as_files(self) -> dict[str, bytes]:
        """Give the file as an entry of ``Recipe.files``."""
        return {FILE: files.json_bytes({"format": FORMAT, **asdict(self)})}

    @classmethod
    def parse(cls, document: bytes, path: Path) -> Self:
        """Invert ``as_files``. ``path`` is for messages."""
        try:
            fields = json.loads(document)
            files.require_format(path, fields["format"], FORMAT)
            training = SetRecord.from_json(fields["training"])
            return cls(training=training, validation=SetRecord.from_json(fields["validation"]))
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{path} is damaged ({error!r}). Restore it, or delete it.") from None
