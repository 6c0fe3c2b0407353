"""The figures of the precision trial, in which a run measures each precision and chooses one."""

import math
from dataclasses import dataclass

from halfstep.report.analysis.lenient import as_dict, as_number
from halfstep.report.analysis.record import Record


@dataclass(frozen=True)
class Trial:
    """The details of a ``trial`` event. Each dictionary is by precision."""

    chosen: str
    message: str
    gflops: dict[str, float]
    """The speed of a large matmul."""
    seconds: dict[str, float]
    """The time of a forward and backward pass, for the precisions that were timed."""
    gradient_errors: dict[str, float]
    """The gradient's relative distance from fp32's."""
    rejected: dict[str, str]
    """Why a precision could not be chosen: disagrees, out_of_memory or not_finite."""
    tolerance: float | None
    """The largest gradient error that was allowed."""

    def speedup(self, precision: str) -> float | None:
        """Return how many times as fast as fp32 the precision is, if both were timed."""
        fp32_seconds = self.seconds.get("fp32")
        seconds = self.seconds.get(precision)
        return fp32_seconds / seconds if fp32_seconds and seconds else None


def trial_of(run: Record) -> Trial | None:
    """Return the run's newest trial, if any. A run that moves to other hardware holds another."""
    events = run.events.of("trial")
    if not events:
        return None
    details = events[-1].details
    rejected = as_dict(details.get("rejected"))
    tolerance = as_number(details.get("tolerance"))
    return Trial(
        chosen=str(details.get("precision", "")),
        message=events[-1].message,
        gflops=_finite_numbers(details.get("gflops")),
        seconds=_finite_numbers(details.get("seconds")),
        gradient_errors=_finite_numbers(details.get("gradient_errors")),
        rejected={precision: str(reason) for precision, reason in rejected.items()},
        tolerance=tolerance if math.isfinite(tolerance) else None,
    )


def _finite_numbers(detail: object) -> dict[str, float]:
    numbers = {precision: as_number(value) for precision, value in as_dict(detail).items()}
    return {precision: number for precision, number in numbers.items() if math.isfinite(number)}
