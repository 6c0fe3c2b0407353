"""Numbers and names, as a person would write them."""

import math
import time
from collections.abc import Sequence

RATES = ("wer", "cer", "eer")
"""The scores that are in percent."""

_NAMES = {
    "wer": "word error rate",
    "cer": "character error rate",
    "eer": "equal error rate",
    "loss": "validation loss",
    "alignment": "attention alignment",
    "separation": "speaker separation",
}


def number(value: float) -> str:
    """Three significant digits, or all of those before the point."""
    if not math.isfinite(value):
        return "not finite"
    if 999.5 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.3g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def compact(value: float) -> str:
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.4g}{letter}"
    return f"{value:.6g}" if 1e-3 <= abs(value) < 1e3 else number(value)


def share(fraction: float) -> str:
    return f"{fraction:.1%}" if 0 < fraction < 0.0995 else f"{fraction:.0%}"


def duration(seconds: float) -> str:
    for size, unit in ((3600, "h"), (60, "min"), (1, "s")):
        if seconds >= size * (1 if size == 1 else 1.5):
            return f"{number(round(seconds / size, 1))} {unit}"
    return f"{number(1000 * seconds)} ms"


def factor(value: str) -> str:
    return value + "\N{MULTIPLICATION SIGN}"


def real_time(audio_rate: float) -> str:
    return f"{factor(number(audio_rate))} real time"


def moment(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(timestamp))


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")


def listed(names: Sequence[str], most: int = 5) -> str:
    shown = [*names[: most - 1], f"{len(names) - most + 1:,} more"] if len(names) > most else names
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def score_name(key: str) -> str:
    return _NAMES.get(key, f"validation {key}")


def score(key: str, value: float) -> str:
    return number(value) + "%" * (key in RATES and math.isfinite(value))


def module(name: str) -> str:
    return name or "the loss function"
