"""Replays in fp32, which tell a failure of mixed precision from one of the data or the weights."""

import math
from typing import NamedTuple

from halfstep.engine.events import DivergenceFound
from halfstep.engine.run.state import LossHistory
from halfstep.engine.step.attempt import Attempt
from halfstep.engine.step.micro_batches import MicroBatch, split
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner


class Anchor(NamedTuple):
    """The last batch that trained well. If it scores badly later, the weights are to blame."""

    micro_batches: list[MicroBatch]
    loss: float


class WeightCheck(NamedTuple):
    """What ``check_weights`` found."""

    divergence: DivergenceFound | None = None
    """Set if the weights count as ruined."""
    anchor_is_nan: bool = False
    """Whether the anchor's loss is not finite, though that alone proves nothing."""


def attempt_in_fp32(
    runner: Runner, micro_batches: list[MicroBatch], config: PassConfig
) -> tuple[Attempt, list[MicroBatch]]:
    """Run the reference implementation in fp32. Return the attempt, and the micro-batches it ran.

    A micro-batch that was sized for half precision is split until it fits, if it can be.
    """
    while True:
        attempt = runner.attempt(micro_batches, config.reference())
        too_large = attempt.out_of_memory_on
        if too_large is None:
            return attempt, micro_batches
        parts = split(too_large, runner.split_rule)
        if not parts:
            return attempt, micro_batches
        index = micro_batches.index(too_large)
        micro_batches = [*micro_batches[:index], *parts, *micro_batches[index + 1 :]]


def check_weights(
    runner: Runner, history: LossHistory, anchor: Anchor | None, config: PassConfig
) -> WeightCheck:
    """Find out whether the weights are ruined: not finite, or failing on the anchor in fp32."""
    runner.undo()  # the failed pass may have written to a parameter
    if not runner.trainable.weights_are_finite():
        return WeightCheck(DivergenceFound("the weights are no longer finite"))
    if anchor is None:
        return WeightCheck()
    replay, _ = attempt_in_fp32(runner, anchor.micro_batches, config)
    if not replay.completed:
        return WeightCheck()

    # With no rise of the loss before it, a NaN may come from outside the weights, and go away.
    is_conclusive = math.isfinite(replay.loss) or history.streak > 0
    if is_conclusive and history.exploded(replay.loss, before=anchor.loss):
        reason = (
            f"a batch whose loss was {anchor.loss:.3g} now gives {replay.loss:.3g}, in fp32 too"
        )
        return WeightCheck(DivergenceFound(reason, loss_before=anchor.loss, loss_now=replay.loss))
    return WeightCheck(anchor_is_nan=math.isnan(replay.loss))
