"""The stages of making a ``Stepper``: placing the model, the first state, and the step's parts."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import nn

from halfstep.engine.autotune.tuner import Tuner
from halfstep.engine.events import PendingEvent
from halfstep.engine.recovery.divergence import DivergenceGuard
from halfstep.engine.run.context import Run
from halfstep.engine.run.requested import Requested
from halfstep.engine.run.state import State
from halfstep.engine.sharding import choice
from halfstep.engine.sharding.base import Sharding
from halfstep.engine.step.bucketed_sync import BucketedSync
from halfstep.engine.step.gradient_sync import GradientSync, SyncAfterVote
from halfstep.engine.step.objective import Objective
from halfstep.engine.step.optimizers import SOLE_NAME, OneOrNamed, as_one
from halfstep.engine.step.report import StepReporter
from halfstep.engine.step.runners import Runners
from halfstep.engine.step.trainable import Trainable
from halfstep.engine.step.transaction import Transaction
from halfstep.engine.step.update import Updater
from halfstep.precision import formats
from halfstep.runtime import distributed, lone_pass
from halfstep.runtime.distributed import World
from halfstep.runtime.system import hardware


class Placement(NamedTuple):
    """Where a model is trained, and what was done to put it there."""

    world: World
    sharding: Sharding
    events: list[PendingEvent]
    """To be logged with the first step."""


def place_model(
    model: nn.Module,
    optimizer: OneOrNamed,
    *,
    precision: str,
    shard: str,
    device: str | torch.device | None,
    memory_limit: int | None,
) -> Placement:
    """Join the job, make fp32 master weights, and move the model to its device or shard it."""
    given = Trainable(model, as_one(optimizer))
    device = given.device if device is None else hardware.pick_device(str(device))
    formats.require(precision, device)
    world = distributed.join(device)
    if world.size > 1:
        lone_pass.require_no_wrapper(model)

    events = []
    count = formats.to_master_weights(model, given.optimizer)
    if count:
        message = f"{count} tensors were in half precision and are now fp32 master weights."
        events.append(PendingEvent("weights", message, {"tensors": count}))
    sharding = choice.apply(shard, given, world, device, memory_limit)  # COLLECTIVE
    return Placement(world, sharding, events)


def prepare_runners(runners: Runners, placement: Placement) -> None:
    """Give each runner the sharding, and have it refuse a loss that talks to other processes."""
    sharding = placement.sharding
    for runner in (runners.joint, *runners.by_name.values()):
        runner.trainable.sharding = sharding
        if placement.world.size > 1 and not sharding.reduces_in_the_pass:
            runner.eager.forward_guard = lone_pass.refusing_collectives


def first_state(requested: Requested, objective_names: list[str], loss_scale: float) -> State:
    """Return the state of a new run, with a loss scale for each objective."""
    state = requested.new_state()
    state.scale = loss_scale
    state.scales = {name: (loss_scale, 0) for name in objective_names if name != SOLE_NAME}
    state.losses.adversarial = len(objective_names) > 1
    return state


def make_transaction(
    run: Run,
    runners: Runners,
    updaters: Mapping[str, Updater],
    placement: Placement,
    *,
    is_resumed: bool,
    rollbacks: int,
    before_update: Callable[[], object] | None,
    after_update: Callable[[], object] | None,
) -> Transaction:
    """Put together what runs the steps."""
    objectives = [
        Objective(run, name, runners.by_name[name], updater) for name, updater in updaters.items()
    ]
    return Transaction(
        run=run,
        objectives=objectives,
        carried=runners.carried,
        gradient_sync=_gradient_sync(placement),
        tuner=Tuner(run, has_reported_costs=is_resumed),
        guard=DivergenceGuard(run, max_rollbacks=rollbacks),
        before_update=before_update,
        after_update=after_update,
        reporter=StepReporter(run),
        announcements=placement.events,
    )


def _gradient_sync(placement: Placement) -> GradientSync:
    if placement.sharding.gradient_sync:
        return placement.sharding.gradient_sync
    if placement.world.size > 1:
        return BucketedSync(placement.world)
    return SyncAfterVote(placement.world)
