"""Finding how many padded seconds fit on a device at once."""

import math

import numpy as np
import torch

from halfstep.data.batching.loader import Examples
from halfstep.data.batching.plan import BUCKET_RATIO
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.runner import PassConfig, Runner

CPU_MAX_DURATION = 150.0
"""Larger micro-batches are no faster on a CPU."""

_CPU_ACTIVATION_BYTES = 3e9
_MOST_BUCKETS = 5
_MARGIN = 0.9


def find_max_duration(
    runner: Runner, examples: Examples, choices: PassConfig, wanted_seconds: float, seed: int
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
            return runner.attempt([MicroBatch(batch, (0,))], choices).too_big is None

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


def _affordable(runner: Runner, examples: Examples, choices: PassConfig, seed: int) -> float:
    """A CPU cannot be probed up to its limit, as the system kills instead of refusing. So this
    counts what the longest clip keeps for the backward pass, but for copies of the weights. The
    budget is fixed, or machines would cut differently."""
    if runner.device.type != "cpu":
        return math.inf
    kept, weights = dict[int, int](), {p.numel() for p in runner.model.parameters()}

    def count(x: torch.Tensor) -> torch.Tensor:
        if x.layout == torch.strided and x.numel() not in weights:
            kept[x.untyped_storage().data_ptr()] = min(x.nbytes, x.untyped_storage().nbytes())
        return x.detach()

    longest = int(examples.lengths.argmax())
    [batch] = examples.load([np.array([longest])], seed, 0)
    with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
        runner.attempt([MicroBatch(batch, (0,))], choices)
    clips = _CPU_ACTIVATION_BYTES // max(sum(kept.values()), 1)
    return float(examples.lengths[longest]) * max(clips, 1)
