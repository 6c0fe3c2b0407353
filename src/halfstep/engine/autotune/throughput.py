"""Noticing a run that is slower than it need be: by its loading, its padding, or its own past."""

import hashlib
import math
import statistics
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.report.analysis import adviser
from halfstep.runtime import trees
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files, hardware

REVIEW_AFTER_STEPS = 30

_WARM_UP_STEPS = 2
_MIN_STEPS_REVIEWED = 3


class StepTiming(NamedTuple):
    """How one step went on this process."""

    work: float
    """How much it trained on, in any unit that is fixed for the run."""
    seconds: float
    waiting_seconds: float
    """The part of ``seconds`` that was spent waiting for data."""
    padding_share: float | None


class _Record(NamedTuple):
    """A run's speed, in work per second, and the versions and settings that it ran with."""

    speed: float
    facts: dict[str, Any]


def padding_share(batches: Iterable[Any]) -> float | None:
    """Return the share of the batches that is padding, or ``None`` if they do not show it.

    It is read from the field ``attention_mask``, ``lengths`` or ``seconds``, if on the host.
    """
    real = 0.0
    padded = 0.0
    for batch in batches:
        mask = (trees.children(batch) or {}).get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.is_cpu:
            real += int(mask.count_nonzero())
            padded += mask.numel()
            continue
        lengths = trees.column(batch, "lengths", "seconds", on_host=True)
        if lengths:
            with suppress(TypeError):  # the field holds something other than numbers
                real += sum(lengths)
                padded += max(lengths) * len(lengths)
    return 1 - real / padded if padded else None


@dataclass
class ThroughputMonitor:
    """Collects the first steps of this process, and has the adviser review them, once."""

    runner: Runner
    _steps: list[StepTiming] = field(default_factory=list)
    _is_reviewed: bool = False

    def add(self, step: StepTiming) -> None:
        """Take note of a step, unless the review is over."""
        if not self._is_reviewed:
            self._steps.append(step)

    @property
    def is_review_due(self) -> bool:
        """Whether enough steps are waiting for ``review``."""
        return len(self._steps) >= REVIEW_AFTER_STEPS

    def review(self, config: PassConfig) -> list[str]:
        """Return advice on the steps so far. Later calls return none."""
        steps = self._steps[_WARM_UP_STEPS:]
        self._steps = []
        self._is_reviewed = True
        if len(steps) < _MIN_STEPS_REVIEWED:
            return []
        waiting_share = statistics.median(step.waiting_seconds / step.seconds for step in steps)
        slowdown, changes = self._compare_with_fastest(steps, config)
        measurements = adviser.Measurements(
            phase_shares={"data": waiting_share},
            padding_share=statistics.mean(step.padding_share or 0 for step in steps),
            slowdown=slowdown,
            changes_since=changes,
        )
        return adviser.advise(measurements)

    def _compare_with_fastest(
        self, steps: list[StepTiming], config: PassConfig
    ) -> tuple[float, list[str]]:
        """Return how many times slower this run is than the fastest like it, and what has changed.

        Runs are alike if they have the same model and hardware, and about the same batch size.
        """
        batch_size = statistics.median(step.work for step in steps)
        if not batch_size:
            return 1.0, []
        speeds = [step.work / (step.seconds - step.waiting_seconds) for step in steps]
        facts = self._facts(config)
        identity = (facts.pop("device"), self.runner.signature(), round(math.log2(batch_size)))
        key = hashlib.sha256(repr(identity).encode()).hexdigest()[:24]

        this_run = _Record(statistics.median(speeds), facts)
        fastest = _enter_record(files.cache_dir() / "speeds" / f"{key}.json", this_run)
        changes = [
            f"{name} was {fastest.facts[name]} and is {value}"
            for name, value in facts.items()
            if fastest.facts.get(name, value) != value
        ]
        return fastest.speed / this_run.speed, changes

    def _facts(self, config: PassConfig) -> dict[str, Any]:
        """Collect the versions and settings that could explain a change in speed."""
        device = self.runner.device
        facts = hardware.describe(device) | {
            "the precision": config.precision,
            "activation checkpointing": "on" if config.recompute else "off",
            "deterministic kernels": "on" if self.runner.deterministic else "off",
        }
        if device.type == "cuda":
            facts["TF32"] = "on" if config.precision == "tf32" else "off"
            facts["CUDA"] = str(torch.version.cuda)
            facts["cuDNN"] = torch.backends.cudnn.version() or 0
        return facts


def _enter_record(path: Path, this_run: _Record) -> _Record:
    """Return the fastest earlier run, and store this one in its place if it is faster."""
    fastest = _Record(speed=0.0, facts={})
    with suppress(UsageError, KeyError, TypeError, ValueError):  # missing or damaged
        saved = files.read_json(path)
        fastest = _Record(float(saved["speed"]), dict(saved["facts"]))
    if this_run.speed > fastest.speed:
        with suppress(OSError):
            files.write_atomically(path, files.json_bytes(this_run._asdict()))
    return fastest
