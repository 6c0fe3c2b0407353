"""Choosing the least sharding that fits, or refusing one that cannot work, and applying it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from torch import nn

from halfstep.engine.sharding import conversion, optimizer_kinds
from halfstep.engine.sharding.base import Shard, Sharding
from halfstep.engine.sharding.model import ShardedModel
from halfstep.engine.sharding.optimizer import ShardedOptimizers, has_partial_state
from halfstep.engine.sharding.units import plan_units
from halfstep.engine.step.optimizers import by_name, parameters_of
from halfstep.engine.step.trainable import Trainable, state_copies
from halfstep.runtime import row_shards
from halfstep.runtime.distributed import World
from halfstep.runtime.errors import UsageError, unknown_name_error
from halfstep.runtime.system import memory
from halfstep.runtime.system.console import say

Optimizers = Sequence[torch.optim.Optimizer]

_MOST_OF_MEMORY: dict[Shard, float] = {"none": 0.75, "optimizer": 0.9}
"""The share of a device that the state may take, for a sharding to be the default.

The rest is for activations. Sharding the optimizer costs little, so it comes sooner.
"""
_UNITS_AT_WORK = 5
"""A sharded model's pass holds two gathered units, one's gradient, and FSDP2's two buffers."""


@dataclass(frozen=True)
class Footprint:
    """The bytes of training's state on one process, from which each sharding's are estimated."""

    weights: int
    gradients: int
    optimizer_state: int
    at_work: int
    """The whole weights and gradients that a pass of a sharded model holds at once."""

    @classmethod
    def of(cls, model: nn.Module, optimizers: Optimizers) -> "Footprint":
        """Measure a model that is still whole."""
        gradients = 0
        optimizer_state = 0
        for optimizer in optimizers:
            trained_bytes = sum(p.nbytes for p in parameters_of(optimizer) if p.requires_grad)
            gradients += trained_bytes
            optimizer_state += state_copies(optimizer) * trained_bytes
        rest, *blocks = (sum(p.nbytes for p in unit) for unit in plan_units(model))
        return cls(
            weights=sum(parameter.nbytes for parameter in model.parameters()),
            gradients=gradients,
            optimizer_state=optimizer_state,
            at_work=2 * rest + _UNITS_AT_WORK * max(blocks, default=0),
        )

    def on_each_device(self, shard: Shard, ranks: int) -> float:
        """Estimate the bytes on each of this many devices."""
        total = self.weights + self.gradients + self.optimizer_state
        if shard == "model":
            return total / ranks + self.at_work
        if shard == "optimizer":
            return self.weights + self.gradients + self.optimizer_state / ranks
        return total


def apply(
    shard: str, given: Trainable, world: World, device: torch.device, memory_limit: int | None
) -> Sharding:
    """Shard as asked, or by the estimate, and put the model on the device. All must call it."""
    model = given.model
    optimizers = list(by_name(given.optimizer).values())
    if shard not in ("auto", *get_args(Shard)):
        raise unknown_name_error("sharding", str(shard), ("auto", *get_args(Shard)))
    if any(map(row_shards.is_sharded, model.parameters())):
        raise UsageError(
            "The model is sharded already, by FSDP or by another Stepper. Pass a whole model, "
            "with shard='model'."
        )
    if world.size == 1:
        if shard in ("optimizer", "model"):
            say(f"--shard {shard} changes nothing on one process.")
        shard = "none"
    else:
        shard = _decide(shard, model, optimizers, world, memory.capacity(device, memory_limit))
    if shard != "optimizer" and any(map(has_partial_state, optimizers)):
        raise UsageError(
            "Another Stepper has divided this optimizer's state among the processes. Make a new "
            "optimizer and resume from a checkpoint, or pass shard='optimizer' again."
        )

    if shard == "model":
        return ShardedModel(model, optimizers[0], world, device, memory_limit)
    sharding = ShardedOptimizers(optimizers, world) if shard == "optimizer" else Sharding()
    if given.device != device:
        model.to(device)
        for optimizer in optimizers:
            if optimizer.state:  # loading puts the state on its parameters' device
                optimizer.load_state_dict(optimizer.state_dict())
    return sharding


def _decide(
    asked: str, model: nn.Module, optimizers: Optimizers, world: World, own_capacity: float
) -> Shard:
    by_rank = world.all_gather((asked, own_capacity))  # COLLECTIVE
    if any(other != asked for other, _ in by_rank):
        raise UsageError("The processes were given different values of --shard. Give all the same.")
    capacity = min(capacity for _, capacity in by_rank)
    is_lazy = any(map(nn.parameter.is_lazy, model.parameters()))
    if asked == "none" or (asked == "auto" and (is_lazy or math.isinf(capacity))):
        return "none"
    if is_lazy:
        raise UsageError(f"--shard {asked} needs the shapes of lazy modules. Call the model once.")

    footprint = Footprint.of(model, optimizers)
    needs = {name: footprint.on_each_device(name, world.size) for name in get_args(Shard)}
    if asked == "auto":
        shard = _least_that_fits(needs, capacity, model, optimizers)
    else:
        shard = "model" if asked == "model" else "optimizer"
        obstacle = _obstacle(shard, model, optimizers)
        if obstacle:
            other = "none" if _obstacle("optimizer", model, optimizers) else "optimizer"
            raise UsageError(f"--shard {shard} cannot be used: {obstacle}. Use --shard {other}.")

    estimates = ", ".join(
        f"{memory.format_bytes(size)} with {name}" for name, size in needs.items()
    )
    room = "" if math.isinf(capacity) else f", which has room for {memory.format_bytes(capacity)}"
    override = " --shard chooses another." if asked == "auto" else ""
    say(
        f"Sharding: {shard}. On each of the {world.size} devices{room}, the weights, gradients and "
        f"optimizer state take about {estimates}.{override}"
    )
    return shard


def _least_that_fits(
    needs: dict[Shard, float], capacity: float, model: nn.Module, optimizers: Optimizers
) -> Shard:
    """Return the least sharding that leaves enough room, or else the one that leaves most."""
    possible: list[Shard] = []
    for shard, need in needs.items():
        obstacle = _obstacle(shard, model, optimizers)
        if obstacle:
            say(f"--shard {shard} would save memory, but {obstacle}.")
        elif shard in _MOST_OF_MEMORY and need <= _MOST_OF_MEMORY[shard] * capacity:
            return shard
        else:
            possible.append(shard)
    return min(possible, key=needs.__getitem__)


def _obstacle(shard: Shard, model: nn.Module, optimizers: Optimizers) -> str | None:
    if shard == "optimizer":
        obstacles = map(optimizer_kinds.obstacle_to_dividing_parameters, optimizers)
        return next(filter(None, obstacles), None)
    if shard == "none":
        return None
    if len(optimizers) > 1:
        return "it trains with one optimizer only"
    return conversion.obstacle_in(model) or optimizer_kinds.obstacle_to_dividing_rows(optimizers[0])
