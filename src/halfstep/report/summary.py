"""``summary.json``: the facts that a report needs beside the logs.

They cannot go into the logs, which must not differ between two runs of the same command.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from halfstep.logs.journal import json_safe
from halfstep.report.analysis import lenient
from halfstep.runtime.system import files

FILE = "summary.json"
FORMAT = 1


@dataclass
class Summary:
    """What the training loop knows about a run: its plan, its time so far, and how it ended."""

    state: str = ""
    """running, finished, stopped early, interrupted or failed. Empty if no loop has said."""
    cause: str = ""
    """The signal or the error that ended the run."""
    commands: list[str] = field(default_factory=list)
    """The last few different commands that started or resumed the run."""
    total_steps: int = 0
    objective: str = ""
    """The name of the validation score that picks the best model."""
    unranked_steps: int = 0
    """The first steps, whose validations do not count towards it."""
    parameters: int = 0
    """How many are trained."""
    utterances: int = 0
    """The examples of an epoch, which may be crops or windows. ``audio_seconds`` is theirs."""
    audio_seconds: float = 0.0
    wall_seconds: float = 0.0
    """The time in the training loop, over all starts. It includes ``validation_seconds``."""
    validation_seconds: float = 0.0
    padding_share: float = 0.0
    padding_steps: int = 0
    """How many steps ``padding_share`` is the mean of."""
    scores: dict[str, float] = field(default_factory=dict)
    """The validation scores of the weights in ``best``."""
    speed_warnings: list[str] = field(default_factory=list)
    """What the run said of its speed after the first steps of its last start."""

    def add_padding(self, share: float) -> None:
        """Add one step's share of padding to the running mean."""
        self.padding_steps += 1
        self.padding_share += (share - self.padding_share) / self.padding_steps

    def write(self, run_dir: Path) -> None:
        """Write the summary into the run folder."""
        document = {"format": FORMAT, **json_safe(asdict(self))}
        files.write_atomically(run_dir / FILE, files.json_bytes(document))

    @classmethod
    def read(cls, run_dir: Path) -> Self:
        """Read a run's summary. A field that is missing or of the wrong type keeps its default."""
        document = lenient.read_json(run_dir / FILE)
        files.require_format(run_dir / FILE, document.get("format", FORMAT), FORMAT)
        summary = cls()
        for name, default in asdict(summary).items():
            if isinstance(document.get(name), type(default)):
                setattr(summary, name, document[name])
        summary.scores = {name: lenient.as_number(score) for name, score in summary.scores.items()}
        return summary
