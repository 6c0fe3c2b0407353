"""MIGRATION: gives events that halfstep 0.1.0 wrote the ``details`` that later ones carry.

That release put some facts only into an event's sentence. This is the one place that reads a
message, and only of an event that lacks those details. The patterns describe stored logs, so they
must not follow changes in the engine's wording.
"""

import re
from dataclasses import replace
from typing import Any

from halfstep.logs.journal import Event

# A trial's sentence, in its longest form:
#   Precision bf16. On NVIDIA H200, matrix products run at fp32 10, tf32 15, bf16 30, fp16 20
#   GFLOP/s. Forward and backward, timed now: fp32 200 ms, tf32 runs out of memory, bf16 100 ms
#   (gradient error 1.20%), fp16 disagrees (gradient error 40.00%); the tolerance is 5%.
_PRECISION = r"\b(fp32|tf32|bf16|fp16)"
_NUMBER = r"(\d+(?:\.\d+)?)"
_MATMUL_RATE = rf"{_PRECISION} {_NUMBER}"
_MILLISECONDS = rf"{_PRECISION} {_NUMBER} ms"
_ERROR_PERCENT = rf"{_PRECISION} (?:\d+ ms|disagrees) \(gradient error {_NUMBER}%"
_TOLERANCE_PERCENT = rf"the tolerance is {_NUMBER}%"
_REJECTIONS = {
    "disagrees": "disagrees",
    "runs out of memory": "out_of_memory",
    "fails or is not finite": "not_finite",
}
_REJECTION = rf"{_PRECISION} ({'|'.join(_REJECTIONS)})"

_FATAL_DIVERGENCE = "Training diverged:"


def upgraded(event: Event) -> Event:
    """Return the event with the details that it lacks. A current event is returned as it is."""
    if event.kind == "trial" and "gflops" not in event.details:
        details = _trial_details(event.message)
    elif event.kind == "divergence" and "fatal" not in event.details:
        details = {"fatal": event.message.startswith(_FATAL_DIVERGENCE)}
    else:
        return event
    return replace(event, details=details | event.details)


def _trial_details(message: str) -> dict[str, Any]:
    # What comes before is dropped, since a device's name may look like anything.
    _, _, measurements = message.rpartition("matrix products run at")
    matmul_rates, _, passes = measurements.partition("GFLOP/s")
    tolerance = re.search(_TOLERANCE_PERCENT, passes)
    return {
        "gflops": _by_precision(_MATMUL_RATE, matmul_rates, divisor=1),
        "seconds": _by_precision(_MILLISECONDS, passes, divisor=1000),
        "gradient_errors": _by_precision(_ERROR_PERCENT, passes, divisor=100),
        "rejected": {name: _REJECTIONS[words] for name, words in re.findall(_REJECTION, passes)},
        "tolerance": float(tolerance[1]) / 100 if tolerance else None,
        "cached": "timed earlier" in passes,
    }


def _by_precision(pattern: str, text: str, divisor: int) -> dict[str, float]:
    return {name: float(number) / divisor for name, number in re.findall(pattern, text)}
