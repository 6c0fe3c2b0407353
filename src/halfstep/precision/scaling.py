"""Dynamic loss scaling. Scales are powers of two, so that scaling and unscaling lose no bit."""

import math
from collections.abc import Callable

INITIAL = 2.0**16
FLOOR = 1.0
CEILING = 2.0**24
GROWTH_STEPS = 500
"""The scale doubles after this many steps without an overflow."""


def highest_finite(failed: float, is_finite: Callable[[float], bool]) -> float | None:
    """Find the highest scale below ``failed`` that works, or ``None`` if not even the floor does.

    ``is_finite`` replays the step at a scale. One halving is the usual cure. After that it bisects
    the exponent, so that a scale which starts 2**100 too high costs 9 replays and not 100.
    """
    if failed <= FLOOR:
        return None
    halved = max(failed / 2, FLOOR)
    if is_finite(halved):
        return halved
    if halved == FLOOR or not is_finite(FLOOR):
        return None

    good_exponent = 0
    bad_exponent = math.ceil(math.log2(halved))
    while bad_exponent - good_exponent > 1:
        middle = (good_exponent + bad_exponent) // 2
        if is_finite(2.0**middle):
            good_exponent = middle
        else:
            bad_exponent = middle
    return 2.0**good_exponent
