"""``summary.json``: what the loop knows and the logs must not, since it differs between runs."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from halfstep.logs.journal import strict
from halfstep.report.analysis.digests import as_number
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files

FILE = "summary.json"
FORMAT = 1


def read_if_sound(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged: that is when a report is wanted most."""
    try:
        return files.read_json(path)
    except UsageError:
        return {}


@dataclass
class Summary:
    state: str = ""
    """running, finished, stopped early, interrupted or failed. Empty if no loop has said."""
    cause: str = ""
    """The signal or the error that ended the run."""
    commands: list[str] = field(default_factory=list)
    total_steps: int = 0
    objective: str = ""
    parameters: int = 0
    utterances: int = 0
    audio_seconds: float = 0.0
    wall_seconds: float = 0.0
    validation_seconds: float = 0.0
    padding_share: float = 0.0
    padding_steps: int = 0
    """How many steps ``padding_share`` is the mean of."""
    scores: dict[str, float] = field(default_factory=dict)
    """Of the weights in ``best``."""

    def add_padding(self, share: float) -> None:
        self.padding_steps += 1
        self.padding_share += (share - self.padding_share) / self.padding_steps

    def write(self, run_dir: Path) -> None:
        document = {"format": FORMAT, **strict(asdict(self))}
        files.write_atomically(run_dir / FILE, files.json_bytes(document))

    @classmethod
    def read(cls, run_dir: Path) -> Self:
        saved, summary = read_if_sound(run_dir / FILE), cls()
        files.require_format(run_dir / FILE, saved.get("format", FORMAT), FORMAT)
        for name, default in asdict(summary).items():
            if isinstance(saved.get(name), type(default)):
                setattr(summary, name, saved[name])
        summary.scores = {name: as_number(value) for name, value in summary.scores.items()}
        return summary
