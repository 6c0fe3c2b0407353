"""All that a run remembers beside its weights and optimizer. Its fields are saved by name."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

from halfstep.engine.step.pass_config import PassConfig
from halfstep.precision import scaling
from halfstep.precision.formats import Numerics
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.errors import newer_release_error
from halfstep.runtime.seeding import derive

EXPLOSION_FACTOR = 10
_RECENT_LOSSES = 50

_ADVERSARIAL_EXPLOSION_FACTOR = 100
_ADVERSARIAL_CEILING = 1e6
"""Times the untrained losses. It catches a growth so slow that the usual loss keeps up."""

_PATHS_EDITION = 2
"""Raised when a fast path is added or changes its meaning, so that stored runs try theirs anew."""


class Position(NamedTuple):
    """Where a batch source stands: two integers, stored as JSON, that the source interprets."""

    epoch: int
    index: int  # type: ignore[assignment]  # shadows tuple.index on purpose
    """The next step within the epoch."""


@dataclass
class LossHistory:
    """Tells an exploding loss from a noisy one."""

    first: float | None = None
    """The loss of the untrained model."""
    recent: list[float] = field(default_factory=list)
    """The last losses that had not exploded."""
    streak: int = 0
    """How many losses in a row have exploded."""
    healthy_step: int = 0
    """The last step whose loss had not exploded."""
    shuffled: bool = False
    """The batches are known to be alike, so a slow rise cannot be put down to the data."""
    adversarial: bool = False
    """There are several losses, which work against each other.

    Those swing, change sign, and come back from near zero. So neither a rise nor a ratio to a small
    value says anything, and only their size is judged, against a floor of 1.
    """

    def combined(self, losses: Sequence[float]) -> float:
        """Return the one number that stands for the losses of a step."""
        return sum(abs(loss) for loss in losses) if self.adversarial else losses[0]

    def begun_again_at(self, step: int) -> "LossHistory":
        """Return a history of the same kind that knows no losses."""
        return LossHistory(healthy_step=step, shuffled=self.shuffled, adversarial=self.adversarial)

    def exploded(self, loss: float, before: float | None = None) -> bool:
        """Return whether the loss rose by many times both the usual and the untrained model's.

        The rise is from ``before``, or by default from the usual loss. NaN counts as exploded.
        """
        if self.first is None:
            return False
        if self.adversarial:
            untrained = max(self.first, 1.0)
            usual = max(untrained, statistics.median(self.recent), before or 0.0)
            limit = min(_ADVERSARIAL_EXPLOSION_FACTOR * usual, _ADVERSARIAL_CEILING * untrained)
            return not abs(loss) <= limit
        if self.shuffled and loss - self.first > EXPLOSION_FACTOR * max(abs(self.first), 1):
            return True
        usual = statistics.median(self.recent)
        rise = loss - (usual if before is None else before)
        return not rise <= EXPLOSION_FACTOR * max(abs(self.first), abs(usual))

    def add(self, step: int, loss: float) -> None:
        """Record the loss of an applied step."""
        if self.exploded(loss):
            self.streak += 1
            return
        if self.first is None:
            self.first = loss
        self.recent = [*self.recent, loss][-_RECENT_LOSSES:]
        self.streak = 0
        self.healthy_step = step


@dataclass
class State:
    """The state of a run. It is the same on every process, which the collectives rely on."""

    seed: int
    step: int = 0
    """The number of updates applied."""
    epoch: int = 0
    index: int = 0
    """The next step of the epoch's plan."""
    plan: dict[str, Any] = field(default_factory=dict)
    """The data's fingerprint, ``batch_seconds``, and how a step is split into micro-batches."""

    precision: str | None = None
    """``None`` until the trial has chosen."""
    asked_precision: str = "auto"
    """What the user asked for, which recovery may have had to overrule."""
    device: str = ""
    """The hardware that the precision and the memory budget were found on."""
    pins: list[str] = field(default_factory=list)
    """The modules that are held in fp32."""
    scale: float = scaling.INITIAL
    """The loss scale. With named optimizers, the lowest of ``scales``."""
    clean_steps: int = 0
    """The updates since the loss scale last overflowed or was doubled."""
    scales: dict[str, tuple[float, int]] = field(default_factory=dict)
    """The same two numbers for each named optimizer."""
    memory_limit: int | None = None
    recompute: bool = False
    """Whether activation checkpointing is on."""
    max_elements: int | None = None
    """The size above which a micro-batch is split, once one has run out of memory."""
    paths: list[str] | None = None
    """The fast paths in use. ``None`` until they have been tried, which on a CPU is seldom."""
    paths_edition: int = _PATHS_EDITION
    banned_paths: list[str] = field(default_factory=list)
    """The fast paths that have crashed a process, and so are not tried again."""

    rollbacks: int = 0
    """Each one halves the learning rate."""
    skips: list[bool] = field(default_factory=list)
    """For the last batches, whether each was skipped. Empty if none was."""
    losses: LossHistory = field(default_factory=LossHistory)
    next_watch: int = 0
    """The step at which fp16's range is next checked."""
    warned: list[str] = field(default_factory=list)
    """The warnings that are not to be repeated: modules' names, and kinds in angle brackets."""

    scores: list[tuple[int, float]] = field(default_factory=list)
    """The step and score of each validated checkpoint."""
    calm_saves: list[int] = field(default_factory=list)
    """The last checkpoints that were saved while the loss had not exploded."""

    @property
    def position(self) -> Position:
        """Where the batch source goes on."""
        return Position(self.epoch, self.index)

    @position.setter
    def position(self, position: Position) -> None:
        self.epoch, self.index = position

    @property
    def pass_config(self) -> PassConfig:
        """How the next step's pass is run. Until the trial has chosen, that is in fp32."""
        return PassConfig(
            numerics=Numerics(self.precision or "fp32", frozenset(self.pins)),
            scale=self.scale,
            recompute=self.recompute,
            max_elements=self.max_elements,
            paths=frozenset(self.paths or ()),
        )

    @property
    def step_seed(self) -> int:
        """The seed of the next step, which depends on nothing but the run's seed and its number."""
        return derive(self.seed, "step", self.step)

    @property
    def lr_factor(self) -> float:
        """What the rollbacks so far multiply the learning rate by."""
        return 0.5**self.rollbacks

    def has_reached(self, *, epochs: int | None, steps: int | None) -> bool:
        """Return whether the run has come to either limit. ``None`` is no limit."""
        if epochs is not None and self.epoch >= epochs:
            return True
        return steps is not None and self.step >= steps

    def add_score(self, score: float) -> None:
        """Record this step's validation score, in place of any that it had. NaN is the worst."""
        earlier = [(step, value) for step, value in self.scores if step != self.step]
        comparable = math.inf if math.isnan(score) else float(score)
        self.scores = [*earlier, (self.step, comparable)]

    def adopt_memory_settings(self, config: PassConfig) -> None:
        """Keep what recovery has learnt about memory."""
        if config.recompute != self.recompute and GRAPHS.name in (self.paths or ()):
            self.paths = None  # such a pass cannot be recorded, so they are tried anew
        self.recompute = config.recompute
        self.max_elements = config.max_elements

    def adopt_numerics(self, config: PassConfig) -> None:
        """Keep the precision, the pins and the fast paths of an applied step."""
        self.pins = sorted(config.pins)
        if self.paths:
            self.paths = sorted(config.paths)
        if self.precision is not None and self.precision != config.precision:
            self.precision = config.precision
            self.paths = None  # they are tried anew in that precision

    def to_json(self) -> dict[str, Any]:
        """Return the fields as nested dicts and lists."""
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "State":
        """Rebuild a state from ``to_json``'s result."""
        _require_known(saved, cls)
        _require_known(saved["losses"], LossHistory)
        state = cls(**saved)
        state.losses = LossHistory(**saved["losses"])
        if saved.get("paths_edition") != _PATHS_EDITION:
            state.paths = None
            state.paths_edition = _PATHS_EDITION
        return state


def _require_known(saved: dict[str, Any], record: type[Any]) -> None:
    unknown = saved.keys() - {known.name for known in fields(record)}
    if unknown:
        raise newer_release_error("The checkpoint", f"the field '{min(unknown)}'")


def best_scored_step(scores: Sequence[tuple[int, float]]) -> int:
    """Return the step with the lowest score, and of equal ones the earliest."""
    _, step = min((score, step) for step, score in scores)
    return step
