"""How a from-scratch recipe's defaults follow from its corpus."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Plan:
    muon: bool
    lr: float
    batch_seconds: float
    steps: int
    """The default length of a run, unless that is over ``most_epochs``."""
    most_epochs: int

    def for_corpus(self, seconds: float) -> dict[str, Any]:
        """A ``Recipe``'s batch and epochs, and validations at about every 20th of the run."""
        batch_seconds = min(self.batch_seconds, max(seconds / 2, 1e-3))
        epochs = min(max(round(self.steps * batch_seconds / seconds), 1), self.most_epochs)
        every = int(epochs * seconds / batch_seconds / 20)
        return {"batch_seconds": batch_seconds, "epochs": epochs, "validate_every_steps": every}

    def rate(self, asked: float | None, fine_tunes: bool) -> float:
        return asked or self.lr * (0.3 if fine_tunes else 1)
