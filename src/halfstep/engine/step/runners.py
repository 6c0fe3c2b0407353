"""A runner for each loss of a step, and one that runs them all to measure them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.engine.loss import LossFunction
from halfstep.engine.step.autograd_graph import leaves_of
from halfstep.engine.step.forward_backward import EagerForwardBackward, LossSums
from halfstep.engine.step.linked_graphs import LinkedGraphs, Member
from halfstep.engine.step.optimizers import SOLE_NAME, OneOrNamed, as_one, by_name, parameters_of
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.engine.step.sharing import SharedResults
from halfstep.runtime.timers import PhaseTimer

Losses = LossFunction | Mapping[str, LossFunction]


class CarriedOver(NamedTuple):
    """What one loss of a step leaves for the next."""

    shared_results: SharedResults
    linked_graphs: LinkedGraphs

    def clear(self) -> None:
        """Let go of it all, at the end of the losses' turns."""
        self.shared_results.clear()
        self.linked_graphs.end_chain()


class Runners(NamedTuple):
    """The runners of a step. With one loss, ``joint`` is that loss's own."""

    joint: Runner
    """It has all the parameters, and runs every loss without updating in between."""
    by_name: dict[str, Runner]
    carried: CarriedOver | None = None


def make_runners(
    model: nn.Module, optimizer: OneOrNamed, loss_fn: Losses, *settings: Any, **options: Any
) -> Runners:
    """Make the runners for one loss or for named ones. The further arguments are ``Runner``'s."""
    if not isinstance(loss_fn, Mapping):
        runner = Runner(model, as_one(optimizer), loss_fn, *settings, **options)
        return Runners(runner, {SOLE_NAME: runner})

    optimizers = by_name(optimizer)
    joint = Runner(model, as_one(optimizer), next(iter(loss_fn.values())), *settings, **options)
    shared_results = SharedResults(list(optimizers.values()), joint.device)
    runners = {}
    for name, member in optimizers.items():
        loss = _SharingLoss(loss_fn[name], shared_results)
        runner = Runner(model, member, loss, *settings, **options)
        runner.crash_watch = joint.crash_watch
        runner.eager.plain_loss_fn = loss_fn[name]
        runner.eager.backward = _OwnGradients(member)
        runners[name] = runner

    members = [Member(runner.eager, runner.trainable) for runner in runners.values()]
    carried = CarriedOver(shared_results, LinkedGraphs(members, shared_results))
    passes = _JointPass([member.eager for member in members], carried)
    joint.forward_backward = passes
    for place, runner in enumerate(runners.values()):
        runner.forward_backward = _ObjectivePass(passes, place)
    return Runners(joint, runners, carried)


class _SharingLoss:
    """A loss function whose calls of ``shared`` functions are served from the step's results."""

    def __init__(self, loss_fn: LossFunction, shared_results: SharedResults) -> None:
        self.__wrapped__ = loss_fn
        self._call = partial(shared_results.call_loss, loss_fn)

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        return self._call(model, batch)


class _OwnGradients:
    """A backward pass that computes the gradients of one optimizer's parameters and no others."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._can_choose: bool | None = None

    def __call__(self, loss: Tensor) -> None:
        if self._can_choose is None:
            self._can_choose = leaves_of([loss]) is not None
        trained = [weight for weight in parameters_of(self._optimizer) if weight.requires_grad]
        if trained:
            # Reentrant checkpointing takes no ``inputs``. The next pass drops the other gradients.
            torch.autograd.backward(loss, inputs=trained if self._can_choose else None)


class _JointPass:
    """Runs each loss in turn on a micro-batch, leaving each optimizer its own loss's gradient.

    Its loss is the sum of the magnitudes of the mean losses, by which divergence is judged.
    """

    def __init__(self, members: Sequence[EagerForwardBackward], carried: CarriedOver) -> None:
        self.members = members
        self.shared_results = carried.shared_results
        self._carried = carried
        self._sums: list[LossSums] = []

    @property
    def returns_sums(self) -> bool | None:
        """Whether all losses are a ``Loss``. One that is a mean makes all need weights."""
        answers = [member.returns_sums for member in self.members]
        if False in answers:
            return False
        return None if None in answers else True

    def __call__(self, batch: Any, config: PassConfig, sums: LossSums, timer: PhaseTimer) -> None:
        if not sums.is_started:
            scale = float(sums.loss_scale)
            self._sums = [LossSums(sums.micro_batch_count, scale) for _ in self.members]
        try:
            for place, own_sums in enumerate(self._sums):
                self.shared_results.begin_pass(place)
                self.shared_results.begin_turn(place, sums.micro_batch, config, may_keep_graph=True)
                self.run_member(place, batch, config, own_sums, timer)
        finally:
            self._carried.clear()

        means = [own.total / torch.where(own.count > 0, own.count, 1) for own in self._sums]
        sums.total = torch.stack(means).abs().sum()
        sums.count = torch.ones_like(sums.total)
        sums.divisor = sums.count
        sums.is_started = True

    def run_member(
        self, place: int, batch: Any, config: PassConfig, sums: LossSums, timer: PhaseTimer
    ) -> None:
        """Run one loss's forward and backward pass."""
        if self._carried.linked_graphs.run(place, batch, config, sums, timer):
            return
        with self.shared_results.earlier_weights_frozen(place, config):
            self.members[place](batch, config, sums, timer)


class _ObjectivePass(NamedTuple):
    """Runs one of the losses, in its turn of a real step."""

    joint: _JointPass
    place: int

    @property
    def returns_sums(self) -> bool | None:
        """Whether all of the step's losses are a ``Loss``."""
        return self.joint.returns_sums

    def __call__(self, batch: Any, config: PassConfig, sums: LossSums, timer: PhaseTimer) -> None:
        shared_results = self.joint.shared_results
        if not sums.is_started:
            shared_results.begin_pass(self.place)
        is_alone = sums.micro_batch_count == 1
        shared_results.begin_turn(self.place, sums.micro_batch, config, may_keep_graph=is_alone)
        self.joint.run_member(self.place, batch, config, sums, timer)
