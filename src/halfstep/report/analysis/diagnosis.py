"""What ``doctor`` measured, as text for a terminal and as JSON."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from halfstep.logs.journal import json_safe
from halfstep.report.analysis import adviser
from halfstep.runtime.system.console import table
from halfstep.runtime.system.memory import format_bytes

_TIGHTEST_MODULES_SHOWN = 5


@dataclass(frozen=True)
class PrecisionMeasurement:
    """The cost and the accuracy of a forward and backward pass on one batch, in one precision."""

    seconds: float
    peak_bytes: int
    gradient_error: float
    """The gradient's relative distance from fp32's."""
    tolerance: float
    """The error up to which it agrees with fp32."""
    native: bool
    """Whether the hardware has instructions for it. If not, it was emulated."""
    pins: dict[str, str]
    """The modules that would have to be held in fp32, each with the reason."""

    @property
    def is_accurate(self) -> bool:
        """Whether the gradient agrees with fp32's. One that is not finite does not."""
        return self.gradient_error <= self.tolerance


@dataclass(frozen=True)
class Diagnosis:
    """The result of ``doctor``. Print it, or take its ``to_json()``."""

    hardware: dict[str, Any]
    precisions: dict[str, PrecisionMeasurement]
    headroom: dict[str, float]
    """How many times each module's values could grow in fp16, the tightest first."""
    underflow_share: float
    phase_seconds: dict[str, float]
    padding_share: float | None
    tf32: str

    @staticmethod
    def best_precision_of(precisions: Mapping[str, PrecisionMeasurement]) -> str:
        """Return the fastest precision that is accurate and that the hardware runs natively."""
        seconds = {
            name: measured.seconds
            for name, measured in precisions.items()
            if measured.native and measured.is_accurate
        }
        return adviser.fastest_precision(seconds)

    @property
    def advice(self) -> list[str]:
        """What to do, in order of the share of a step's time that it could save."""
        best = self.best_precision_of(self.precisions)
        inaccurate = [name for name, result in self.precisions.items() if not result.is_accurate]
        measurements = adviser.Measurements(
            phase_shares=self._phase_shares(),
            padding_share=self.padding_share,
            best_precision=best,
            speedup=self._speedup(best),
            pins={name: list(result.pins) for name, result in self.precisions.items()},
            inaccurate_precisions=inaccurate,
            headroom=self.headroom,
        )
        return adviser.advise(measurements)

    def to_json(self) -> dict[str, Any]:
        """Return the fields, with ``best`` and ``advice``, in a form that ``json.dumps`` takes."""
        conclusions = {"best": self.best_precision_of(self.precisions), "advice": self.advice}
        document: dict[str, Any] = json_safe(asdict(self) | conclusions)
        return document

    def __str__(self) -> str:
        lines = [
            ", ".join(f"{key} {value}" for key, value in self.hardware.items()),
            "",
            self._precision_table(),
            "",
            *self._lines_about_fp16(),
            *self._lines_about_time(),
            "",
            "What to do, in order of gain:",
            *(f"{number}. {text}" for number, text in enumerate(self.advice, 1)),
        ]
        return "\n".join(lines)

    def _speedup(self, precision: str) -> float:
        return self.precisions["fp32"].seconds / self.precisions[precision].seconds

    def _phase_shares(self) -> dict[str, float]:
        step_seconds = sum(self.phase_seconds.values())
        return {phase: seconds / step_seconds for phase, seconds in self.phase_seconds.items()}

    def _precision_table(self) -> str:
        rows = [["precision", "forward and backward", "speed", "peak memory", "gradient error"]]
        for name, measured in self.precisions.items():
            error = measured.gradient_error
            row = [
                name if measured.native else f"{name} (emulated)",
                f"{1000 * measured.seconds:.1f} ms",
                f"{self._speedup(name):.2f}x",
                format_bytes(measured.peak_bytes),
                f"{error:.3%}" if math.isfinite(error) else "not finite",
            ]
            rows.append(row)
        return table(rows)

    def _lines_about_fp16(self) -> list[str]:
        overflows: list[str] = []
        for measured in self.precisions.values():
            overflows.extend(f"  {reason}" for reason in measured.pins.values())
        rooms = [f"{name or 'top level'} {room:.0f}x" for name, room in self.headroom.items()]
        tightest = ", ".join(rooms[:_TIGHTEST_MODULES_SHOWN])
        return [
            "Would overflow:" if overflows else "Would overflow: nothing",
            *overflows,
            f"Least headroom in fp16: {tightest or 'no module runs in fp16'}",
            f"Gradients near underflow in fp16: {self.underflow_share:.1%}",
        ]

    def _lines_about_time(self) -> list[str]:
        step_seconds = sum(self.phase_seconds.values())
        phases = ", ".join(f"{phase} {share:.0%}" for phase, share in self._phase_shares().items())
        padding = "unknown" if self.padding_share is None else f"{self.padding_share:.0%}"
        return [
            f"A step of {1000 * step_seconds:.0f} ms: {phases}",
            f"Padding: {padding}",
            f"TF32: {self.tf32}",
        ]
