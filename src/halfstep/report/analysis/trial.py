"""The precision trial's figures, out of its event, which every stored run has as a sentence."""

import re
from dataclasses import dataclass

from halfstep.report.analysis.record import Record

_NAME, _NUMBER = r"\b(fp32|tf32|bf16|fp16)", r"(\d+(?:\.\d+)?)"


@dataclass(frozen=True)
class Trial:
    chosen: str
    message: str
    gigaflops: dict[str, float]
    milliseconds: dict[str, float]
    error_percent: dict[str, float]
    failures: dict[str, str]
    tolerance_percent: float | None

    def speedup(self, name: str) -> float | None:
        """Over fp32, if both were timed."""
        exact, own = self.milliseconds.get("fp32"), self.milliseconds.get(name)
        return exact / own if exact and own else None


def trial_of(run: Record) -> Trial | None:
    """The newest: a run that moves to other hardware holds another."""
    if not (events := run.events.of("trial")):
        return None
    message = events[-1].message
    products, _, passes = message.rpartition("matrix products run at")[2].partition("GFLOP/s")
    tolerance = re.search(rf"the tolerance is {_NUMBER}%", passes)

    def figures(pattern: str, text: str) -> dict[str, float]:
        return {name: float(value) for name, value in re.findall(pattern, text)}

    return Trial(
        str(events[-1].details.get("precision", "")),
        message,
        figures(rf"{_NAME} {_NUMBER}", products),
        figures(rf"{_NAME} {_NUMBER} ms", passes),
        figures(rf"{_NAME} (?:\d+ ms|disagrees) \(gradient error {_NUMBER}%", passes),
        dict(re.findall(rf"{_NAME} (disagrees|runs out of memory|fails or is not finite)", passes)),
        float(tolerance[1]) if tolerance else None,
    )
