"""All that a run remembers beside its weights and optimizer. Its fields are saved by name."""

import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from halfstep.engine.step.runner import PassConfig
from halfstep.precision import scaling
from halfstep.precision.formats import Numerics
from halfstep.runtime.seeding import derive

EXPLOSION_FACTOR = 10
_RECENT_LOSSES = 50


@dataclass
class LossHistory:
    """Tells an exploding loss from a noisy one."""

    first: float | None = None
    recent: list[float] = field(default_factory=list)
    """The last losses that had not exploded."""
    streak: int = 0
    """How many in a row have."""
    healthy_step: int = 0
    shuffled: bool = False
    """The batches are known to be alike, so a slow rise cannot be put down to the data."""

    def exploded(self, loss: float, before: float | None = None) -> bool:
        """Whether it rose by many times both the usual loss and that of the untrained model."""
        if self.first is None:
            return False
        if self.shuffled and loss - self.first > EXPLOSION_FACTOR * max(abs(self.first), 1):
            return True
        usual = statistics.median(self.recent)
        rise = loss - (usual if before is None else before)
        return not rise <= EXPLOSION_FACTOR * max(abs(self.first), abs(usual))

    def add(self, step: int, loss: float) -> None:
        if self.exploded(loss):
            self.streak += 1
        else:
            self.first = loss if self.first is None else self.first
            self.recent = [*self.recent[1 - _RECENT_LOSSES :], loss]
            self.streak, self.healthy_step = 0, step


@dataclass
class State:
    seed: int
    step: int = 0
    """Updates applied."""
    epoch: int = 0
    index: int = 0
    """The next step of the epoch's plan."""
    plan: dict[str, Any] = field(default_factory=dict)
    """The data's fingerprint, ``batch_seconds``, and the cut into micro-batches."""

    precision: str | None = None
    """``None`` until the trial has chosen."""
    asked_precision: str = "auto"
    device: str = ""
    """The hardware that the precision and the memory budget were found on."""
    pins: list[str] = field(default_factory=list)
    scale: float = scaling.INITIAL
    clean_steps: int = 0
    memory_limit: int | None = None
    recompute: bool = False
    max_elements: int | None = None
    paths: list[str] | None = None
    """The fast paths in use. ``None`` until they have been tried, which on a CPU is never."""

    rollbacks: int = 0
    """Each one halves the learning rate."""
    skips: list[bool] = field(default_factory=list)
    """For the last batches, whether each was skipped."""
    losses: LossHistory = field(default_factory=LossHistory)
    next_watch: int = 0
    warned: list[str] = field(default_factory=list)

    scores: list[tuple[int, float]] = field(default_factory=list)
    calm_saves: list[int] = field(default_factory=list)
    """The last checkpoints that were saved while the loss had not exploded."""

    @property
    def choices(self) -> PassConfig:
        numerics = Numerics(self.precision or "fp32", frozenset(self.pins))
        paths = frozenset(self.paths or ())
        return PassConfig(numerics, self.scale, self.recompute, self.max_elements, paths)

    @property
    def step_seed(self) -> int:
        return derive(self.seed, "step", self.step)

    def adopt(self, choices: PassConfig) -> None:
        """Keep the choices of an applied step, and grow the loss scale after many clean ones."""
        self.clean_steps = self.clean_steps + 1 if choices.scale == self.scale else 0
        self.scale, self.pins = choices.scale, sorted(choices.numerics.pins)
        self.paths = self.paths and sorted(choices.paths)
        if self.precision not in (None, choices.numerics.precision):
            self.precision, self.paths = choices.numerics.precision, None
        if self.clean_steps >= scaling.GROWTH_STEPS and self.scale < scaling.CEILING:
            self.scale, self.clean_steps = self.scale * 2, 0

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "State":
        state = cls(**saved)
        state.losses = LossHistory(**saved["losses"])
        return state
