"""The findings of ``doctor``, and the advice that follows from them."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from halfstep.logs.journal import strict
from halfstep.report.analysis.thresholds import LOW_HEADROOM, MIN_SPEEDUP
from halfstep.runtime.system.console import table
from halfstep.runtime.system.memory import format_bytes


@dataclass(frozen=True)
class Measured:
    """One precision on one batch, forward and backward."""

    seconds: float
    peak_bytes: int
    gradient_error: float
    tolerance: float
    """The error up to which it agrees with fp32."""
    native: bool
    """Whether the hardware has instructions for it. If not, it was rehearsed."""
    pins: dict[str, str]
    """The modules that would have to be held in fp32, each with the reason."""


@dataclass(frozen=True)
class Diagnosis:
    hardware: dict[str, Any]
    precisions: dict[str, Measured]
    headroom: dict[str, float]
    """How many times each module's values could grow in fp16, the tightest first."""
    underflow_share: float
    phase_seconds: dict[str, float]
    padding_share: float | None
    tf32: str

    @staticmethod
    def best_of(precisions: Mapping[str, Measured]) -> str:
        sound = [n for n, m in precisions.items() if m.native and m.gradient_error <= m.tolerance]
        cost = {n: precisions[n].seconds * (1 if n == "fp32" else MIN_SPEEDUP) for n in sound}
        return min(cost, key=cost.__getitem__, default="fp32")

    @property
    def advice(self) -> list[str]:
        """What to do, in order of the share of a step's time that it could save."""
        best, step = self.best_of(self.precisions), sum(self.phase_seconds.values())
        speedup = self.precisions["fp32"].seconds / self.precisions[best].seconds
        found = [(0.0, "Stay in fp32 here: no other precision is both faster and in agreement.")]
        if best != "fp32":
            found = [
                (1 - 1 / speedup, f"Train in {best}: it runs {speedup:.2f} times as fast as fp32.")
            ]
        if (share := self.phase_seconds["data"] / step) > 0.05:
            found.append((share, f"Add loader workers: waiting for data is {share:.0%} of a step."))
        if (share := self.padding_share or 0) > 0.15:
            found.append((share, f"Batch by duration: {share:.0%} of these batches is padding."))
        if (share := self.phase_seconds["update"] / step) > 0.2:
            found.append((share / 2, f"Try larger batches: the update is {share:.0%} of a step."))
        for name, measured in self.precisions.items():
            if measured.pins:
                pins = ", ".join(pin or "the loss function" for pin in measured.pins)
                found.append((0, f"In {name}, keep {pins} in fp32; halfstep does so by itself."))
            if not measured.gradient_error <= measured.tolerance:
                found.append((0, f"Avoid {name}: its gradient disagrees with fp32's."))
        if tight := [name for name, room in self.headroom.items() if room < LOW_HEADROOM]:
            names = ", ".join(name or "the loss function" for name in tight[:3])
            found.append((0, f"Prefer bf16 to fp16: there is little headroom in {names}."))
        return [text for _, text in sorted(found, key=lambda item: -item[0])]

    def to_json(self) -> dict[str, Any]:
        best = self.best_of(self.precisions)
        plain: dict[str, Any] = strict(asdict(self) | {"best": best, "advice": self.advice})
        return plain

    def __str__(self) -> str:
        exact, step = self.precisions["fp32"].seconds, sum(self.phase_seconds.values())
        rows = [("precision", "forward and backward", "speed", "peak memory", "gradient error")]
        rows += [
            (
                name if m.native else f"{name} (emulated)",
                f"{1000 * m.seconds:.1f} ms",
                f"{exact / m.seconds:.2f}x",
                format_bytes(m.peak_bytes),
                f"{m.gradient_error:.3%}" if math.isfinite(m.gradient_error) else "not finite",
            )
            for name, m in self.precisions.items()
        ]
        pins = [f"  {reason}" for m in self.precisions.values() for reason in m.pins.values()]
        rooms = [f"{name or 'top level'} {room:.0f}x" for name, room in self.headroom.items()]
        phases = [f"{phase} {seconds / step:.0%}" for phase, seconds in self.phase_seconds.items()]
        padding = "unknown" if self.padding_share is None else f"{self.padding_share:.0%}"
        lines = [
            ", ".join(f"{key} {value}" for key, value in self.hardware.items()),
            "",
            table(rows),
            "",
            "Would overflow:" if pins else "Would overflow: nothing",
            *pins,
            f"Least headroom in fp16: {', '.join(rooms[:5]) or 'no module runs in fp16'}",
            f"Gradients near underflow in fp16: {self.underflow_share:.1%}",
            f"A step of {1000 * step:.0f} ms: {', '.join(phases)}",
            f"Padding: {padding}",
            f"TF32: {self.tf32}",
            "",
            "What to do, in order of gain:",
            *(f"{number}. {text}" for number, text in enumerate(self.advice, 1)),
        ]
        return "\n".join(lines)
