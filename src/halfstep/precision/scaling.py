"""Dynamic loss scaling. Scales are powers of two, so that scaling and unscaling lose no bit."""

import math
from collections.abc import Callable

INITIAL = 2.0**16
FLOOR = 1.0
CEILING = 2.0**24
GROWTH_STEPS = 500


def highest_finite(failed: float, is_finite: Callable[[float], bool]) -> float | None:
    """The highest scale below ``failed`` that works, or ``None`` if not even the floor does.

    One halving is the usual cure. After that it bisects the exponent, so that a scale which starts
    2**100 too high costs 9 replays and not 100.
    """
    if failed <= FLOOR:
        return None
    half = max(failed / 2, FLOOR)
    if is_finite(half):
        return half
    if half == FLOOR or not is_finite(FLOOR):
        return None
    good, bad = 0, math.ceil(math.log2(half))
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if is_finite(2.0**middle) else (good, middle)
    return 2.0**good
