"""Formats numbers and names as a person would write them."""

import math
import time
from collections.abc import Sequence

from halfstep.report.analysis import forgetting

ERROR_RATES = ("wer", "cer", "eer")
"""The validation scores that are error rates, in percent."""

_SCORE_NAMES = {
    "wer": "word error rate",
    "cer": "character error rate",
    "eer": "equal error rate",
    "loss": "validation loss",
    "alignment": "attention alignment",
    "separation": "speaker separation",
    **{key: measure.label for key, measure in forgetting.MEASURES.items()},
}


def number(value: float) -> str:
    """Write three significant digits, or all of those before the point: 0.123, 1e-5, 12,345."""
    if not math.isfinite(value):
        return "not finite"
    if 999.5 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    text = f"{value:.3g}"
    return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def compact(value: float) -> str:
    """Write a number briefly, for a tick of an axis: 0.25, 1.5k, 2M."""
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.4g}{letter}"
    if 1e-3 <= abs(value) < 1e3:
        return f"{value:.6g}"
    return number(value)


def share(fraction: float) -> str:
    """Write a fraction in percent, with a decimal if it is below ten: 2.5%, 25%."""
    if 0 < fraction < 0.0995:
        return f"{fraction:.1%}"
    return f"{fraction:.0%}"


def duration(seconds: float) -> str:
    """Write a time in the unit that suits it: 40 ms, 75 s, 2.5 min, 3 h."""
    if seconds >= 1.5 * 3600:
        return f"{number(round(seconds / 3600, 1))} h"
    if seconds >= 1.5 * 60:
        return f"{number(round(seconds / 60, 1))} min"
    if seconds >= 1:
        return f"{number(round(seconds, 1))} s"
    return f"{number(1000 * seconds)} ms"


def moment(timestamp: float) -> str:
    """Write a date and time in UTC, to the minute."""
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(timestamp))


def counted(count: float, noun: str) -> str:
    """Write a count with its noun: 1 step, 2,000 steps."""
    ending = "" if count == 1 else "s"
    return f"{count:,.0f} {noun}{ending}"


def times(count: int) -> str:
    """Write how often: once, twice, 3 times."""
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")


def listed(names: Sequence[str], at_most: int = 5) -> str:
    """Join names into a phrase of at most so many items: "a, b and c", or "a, b and 7 more"."""
    items = list(names)
    if len(items) > at_most:
        items = items[: at_most - 1]
        items.append(f"{len(names) - len(items):,} more")
    if len(items) <= 1:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def capital(text: str) -> str:
    """Capitalise the first letter, and leave the others as they are."""
    return text[:1].upper() + text[1:]


def score_name(key: str) -> str:
    """Spell out the key of a validation score: "wer" is the word error rate."""
    return _SCORE_NAMES.get(key, f"validation {key}")


def score(key: str, value: float) -> str:
    """Write a validation score, with a percent sign if it is an error rate."""
    if key in ERROR_RATES and math.isfinite(value):
        return f"{number(value)}%"
    return number(value)


def module(name: str) -> str:
    """Name a module. The empty name means the code outside every submodule."""
    return name or "the loss function"
