"""Finding how many padded seconds fit on a device at once."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from halfstep.data.batching.loader import Examples
from halfstep.data.batching.plan import BUCKET_RATIO, Seconds
from halfstep.engine.step.half_weights import HALF_WEIGHTS
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.runtime.cuda.graphs import GRAPHS

CPU_MAX_DURATION = 150.0
"""Larger micro-batches are no faster on a CPU."""

_CPU_ACTIVATION_BYTES = 3e9
_MAX_LENGTHS_PROBED = 5
_SEARCH_RESOLUTION = 16
"""The search for a batch size ends within one part in this many."""
_MARGIN = 0.9
"""For fragmentation, and for clips that augmentation lengthens."""
_ROOM_FOR_GRAPHS = 2.5
"""How many times its activations a micro-batch needs with CUDA graphs.

Their pool keeps the largest pass's memory, and an eager pass needs as much again beside it: to warm
up a new shape, or to diagnose a failure. Another batch may also get more padding than the probe.
"""
_GRADIENT_COPIES = {GRAPHS.name: 2, HALF_WEIGHTS.name: 1}
"""How many sets of gradients a path keeps beside those of one eager pass.

Graphs have one in their pool and one for their results. Half-precision weights get all their
gradients at once, so those of earlier micro-batches are still there.
"""


def find_max_duration(
    runner: Runner, examples: Examples, config: PassConfig, wanted_seconds: float, seed: int
) -> float:
    """Find the padded seconds at which every bucket's worst batch fits, or 0 if one clip does not.

    It looks no higher than ``wanted_seconds`` of audio need. Call it inside a transaction.
    """
    lengths = examples.lengths
    max_duration = wanted_seconds * BUCKET_RATIO + 2 * float(lengths.max())
    if runner.device.type != "cuda" and not runner.memory_limit:
        within_budget = _within_cpu_budget(runner, examples, config, seed)
        return min(max_duration, CPU_MAX_DURATION, within_budget)

    # Recording a graph for each probe would be slow, so an eager pass on more rows stands in.
    room = _ROOM_FOR_GRAPHS if GRAPHS.name in config.paths else 1
    try:
        _held_until_return = _allocate_gradient_copies(runner, config)
    except torch.OutOfMemoryError:
        return 0.0
    eager = config.without_path(GRAPHS.name)

    def copies_fit(example: int, count: int) -> bool:
        [batch] = examples.load([np.full(count, example)], seed, 0)
        probe = [MicroBatch(batch, (0,))]
        attempt = runner.attempt(probe, eager)
        if attempt.error and eager.paths:  # which says nothing of memory
            attempt = runner.attempt(probe, eager.without_paths())
        return attempt.out_of_memory_on is None

    for example in _examples_to_probe(lengths):
        seconds = float(lengths[example])
        wanted_count = max(min(int(max_duration / seconds), len(lengths)), 1)
        needed_count = math.ceil(wanted_count * room)
        if copies_fit(example, needed_count):
            continue
        count = _largest_count(partial(copies_fit, example), too_many=needed_count)
        if not count:
            return 0.0
        max_duration = min(max_duration, max(count / room, 1) * seconds * _MARGIN)
    return max_duration


def _allocate_gradient_copies(runner: Runner, config: PassConfig) -> list[torch.Tensor]:
    """Allocate what the config's paths need whatever the batch, and a probe would not show."""
    copies = max((_GRADIENT_COPIES.get(name, 0) for name in config.paths), default=0)
    trained = [parameter for parameter in runner.trainable.parameters() if parameter.requires_grad]
    return [torch.empty_like(parameter) for parameter in trained * copies]


def _examples_to_probe(lengths: Seconds) -> list[int]:
    """Pick a few examples, longest first, whose lengths are evenly spaced on a log scale.

    Memory is not proportional to seconds, so a few long clips and many short ones are both tried.
    """
    order = np.argsort(-lengths, kind="stable")
    descending = lengths[order]
    longest = descending[0]
    shortest = descending[-1]
    bucket_count = int(math.log(longest / shortest, BUCKET_RATIO)) + 1
    edges = np.geomspace(longest, shortest, min(bucket_count, _MAX_LENGTHS_PROBED) + 1)
    upper_edges = edges[:-1] * (1 + 1e-9)  # so that rounding excludes no clip that is on one
    longest_below_each = np.searchsorted(-descending, -upper_edges).tolist()
    return [int(order[place]) for place in dict.fromkeys(longest_below_each)]


def _largest_count(fits: Callable[[int], bool], too_many: int) -> int:
    """Bisect for about the largest count that fits, which may be 0."""
    fitting = 0
    while too_many - fitting > max(1, fitting // _SEARCH_RESOLUTION):
        middle = (fitting + too_many) // 2
        if fits(middle):
            fitting = middle
        else:
            too_many = middle
    return fitting


def _within_cpu_budget(runner: Runner, examples: Examples, config: PassConfig, seed: int) -> float:
    """Return the padded seconds whose activations fit in a CPU's fixed budget.

    A CPU cannot be probed up to its limit, as the system kills instead of refusing. So this counts
    what the longest clip keeps for the backward pass, but for copies of the weights. The budget is
    fixed, or different machines would make different micro-batches.
    """
    if runner.device.type != "cpu":
        return math.inf
    weight_sizes = {parameter.numel() for parameter in runner.model.parameters()}
    bytes_by_storage: dict[int, int] = {}

    def count_saved(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout == torch.strided and tensor.numel() not in weight_sizes:
            storage = tensor.untyped_storage()
            bytes_by_storage[storage.data_ptr()] = min(tensor.nbytes, storage.nbytes())
        return tensor.detach()

    longest = int(examples.lengths.argmax())
    [batch] = examples.load([np.array([longest])], seed, 0)
    with torch.autograd.graph.saved_tensors_hooks(count_saved, lambda tensor: tensor):
        runner.attempt([MicroBatch(batch, (0,))], config)
    clip_count = _CPU_ACTIVATION_BYTES // max(sum(bytes_by_storage.values()), 1)
    return float(examples.lengths[longest]) * max(clip_count, 1)
