"""Finding how many padded seconds fit on a device at once."""

import math

import numpy as np

from halfstep.data.loader import Examples
from halfstep.data.plan import BUCKET_RATIO
from halfstep.engine.pieces import Piece
from halfstep.engine.runner import Choices, Runner

CPU_MAX_DURATION = 150.0
"""Larger micro-batches are no faster on a CPU."""

_CPU_ACTIVATION_BYTES = 4e9
_MOST_BUCKETS = 5
_MARGIN = 0.9


def find_max_duration(
    runner: Runner, examples: Examples, choices: Choices, wanted_seconds: float, seed: int
) -> float:
    """The padded seconds at which every bucket's worst batch fits, or 0 if one clip does not.

    It looks no higher than ``wanted_seconds`` of audio need.
    """
    lengths = examples.lengths
    enough = wanted_seconds * BUCKET_RATIO + 2 * float(lengths.max())
    if runner.device.type != "cuda" and not runner.memory_limit:
        return min(enough, CPU_MAX_DURATION, _affordable(runner, examples, choices, seed))

    order = np.argsort(-lengths, kind="stable")
    descending = lengths[order]
    span = math.log(descending[0] / descending[-1], BUCKET_RATIO)
    tops = np.geomspace(descending[0], descending[-1], min(int(span) + 1, _MOST_BUCKETS) + 1)[:-1]
    found = enough
    for start in dict.fromkeys(np.searchsorted(-descending, -tops * (1 + 1e-9)).tolist()):
        longest = float(descending[start])

        def fits(count: int, start: int = start) -> bool:
            [batch] = examples.load([np.full(count, order[start])], seed, 0)
            return runner.attempt([Piece(batch, (0,))], choices).too_big is None

        good, bad = 0, max(min(int(found / longest), len(lengths)), 1)
        if fits(bad):
            continue
        while bad - good > max(1, good // 16):
            middle = (good + bad) // 2
            good, bad = (middle, bad) if fits(middle) else (good, middle)
        if not good:
            return 0.0
        # The margin is for fragmentation, and for clips that augmentation lengthens.
        found = min(found, good * longest * _MARGIN)
    return found


def _affordable(runner: Runner, examples: Examples, choices: Choices, seed: int) -> float:
    """A CPU cannot be probed up to its limit, as the system kills instead of refusing. So the
    longest clip's tensors are counted. The budget is fixed, or machines would cut differently."""
    if runner.device.type != "cpu":
        return math.inf
    longest = int(examples.lengths.argmax())
    [batch] = examples.load([np.array([longest])], seed, 0)
    peak = runner.attempt([Piece(batch, (0,))], choices, measure_memory=True).peak_bytes
    gradients = sum(p.nbytes for p in runner.parameters() if p.requires_grad)
    activations = max(peak - runner.resident_bytes() - gradients, 1)
    return float(examples.lengths[longest]) * max(_CPU_ACTIVATION_BYTES // activations, 1)
