"""Noticing a run that is slower than it need be: by its loading, its padding, or its own past."""

import hashlib
import math
import statistics
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from halfstep.engine.step.runner import PassConfig, Runner
from halfstep.runtime import trees
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files, hardware

REVIEW_AFTER_STEPS = 30

_WARM_UP_STEPS = 2
_MUCH_SLOWER = 1.5
_MUCH_WAITING = 0.1
_MUCH_PADDING = 0.4


def padding_share(batches: Any) -> float | None:
    """From the batches' field ``attention_mask``, ``lengths`` or ``seconds``, if they have one."""
    real = padded = 0.0
    for batch in batches:
        mask = (trees.children(batch) or {}).get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.is_cpu:
            real, padded = real + int(mask.count_nonzero()), padded + mask.numel()
        elif lengths := trees.column(batch, "lengths", "seconds", on_host=True):
            with suppress(TypeError):
                real, padded = real + sum(lengths), padded + max(lengths) * len(lengths)
    return 1 - real / padded if padded else None


@dataclass
class ThroughputMonitor:
    """Reviews the first steps of this process, once."""

    runner: Runner
    _steps: list[tuple[float, float, float, float | None]] = field(default_factory=list)
    _is_reviewed: bool = False

    def add(self, work: float, seconds: float, waited: float, padding: float | None) -> bool:
        """Note a step that did ``work``, in any fixed unit. True when it is time for ``review``."""
        if not self._is_reviewed:
            self._steps.append((work, seconds, waited, padding))
        return len(self._steps) >= REVIEW_AFTER_STEPS

    def review(self, choices: PassConfig) -> list[str]:
        steps, self._steps = self._steps[_WARM_UP_STEPS:], []
        self._is_reviewed = True
        if len(steps) < 3:
            return []
        findings = []
        waiting = statistics.median(waited / seconds for _, seconds, waited, _ in steps)
        if waiting > _MUCH_WAITING:
            findings.append(
                f"Loading limits the speed: {waiting:.0%} of a step is spent waiting for data. Use "
                "more workers (--workers), raise --cache-size if the feature cache is full, or "
                "copy the audio to a local disk."
            )
        if (padding := statistics.mean(share or 0 for *_, share in steps)) > _MUCH_PADDING:
            findings.append(
                f"{padding:.0%} of the batches is padding. Batch clips of similar length, as "
                "Stepper.batches does, or lower --max-duration."
            )
        size = statistics.median(work for work, *_ in steps)
        speed = statistics.median(work / (seconds - waited) for work, seconds, waited, _ in steps)
        return findings + self._compare(speed, size, choices) if size else findings

    def _compare(self, speed: float, size: float, choices: PassConfig) -> list[str]:
        """With the fastest earlier run of this model on this hardware, at about this batch size."""
        runner, precision = self.runner, choices.numerics.precision
        facts = hardware.describe(runner.device) | {
            "the precision": precision,
            "activation checkpointing": "on" if choices.recompute else "off",
            "deterministic kernels": "on" if runner.deterministic else "off",
        }
        if runner.device.type == "cuda":
            facts["TF32"] = "on" if precision == "tf32" else "off"
            facts |= {"CUDA": str(torch.version.cuda), "cuDNN": torch.backends.cudnn.version() or 0}
        identity = facts.pop("device"), runner.signature(), round(math.log2(size))
        name = hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
        path, best, then = files.cache_dir() / "speeds" / f"{name}.json", 0.0, {}
        with suppress(UsageError, KeyError, TypeError, ValueError):
            saved = files.read_json(path)
            best, then = float(saved["speed"]), dict(saved["facts"])
        if speed > best:
            with suppress(OSError):
                files.write_atomically(path, files.json_bytes({"speed": speed, "facts": facts}))
        changes = [f"{k} was {then[k]} and is {v}" for k, v in facts.items() if then.get(k, v) != v]
        if best < speed * (_MUCH_SLOWER if changes else 2 * _MUCH_SLOWER):
            return []
        cause = "; ".join(changes) or "no version or setting has, so the machine may be busy"
        return [
            f"This run is {best / speed:.1f} times slower than an earlier one of the same model on "
            f"this hardware. What has changed: {cause}."
        ]
