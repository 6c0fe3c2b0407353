"""How far a pass's gradient is from that of the reference implementation in fp32."""

import itertools
import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from statistics import median_high
from typing import NamedTuple

from halfstep.engine.step import optimizers
from halfstep.engine.step.attempt import Attempt
from halfstep.engine.step.micro_batches import MicroBatch, split
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.precision import agreement, scaling
from halfstep.report.analysis.thresholds import GRADIENT_TOLERANCE

# Some pretrained models amplify any disturbance, dropout far more than rounding. An error of half
# of what the model's own randomness does adds a quarter to a half to the gradient's variance.
_SHARE_OF_NOISE_TOLERATED = 1 / 2
_MAX_TOLERANCE = 0.5

# What is added to a micro-batch's key, to give it another seed.
_NOISE_DRAW = -1
LATER_DRAWS = (-2, -3, -4, -5, -6, -7)


class Reference(NamedTuple):
    """The gradient to compare with, and the micro-batches that it is of."""

    micro_batches: Sequence[MicroBatch]
    gradient: agreement.Gradient
    """It is on the host, so that a comparison needs no more of a GPU's memory than a step."""
    has_dropout: bool = False
    """Whether dropout was left on, since the model raises without it."""

    def same_dropout(self, runner: Runner) -> AbstractContextManager[None]:
        """Return the context in which passes can be compared with this one."""
        return nullcontext() if self.has_dropout else agreement.without_dropout(runner.model)

    def error_of(self, runner: Runner, attempt: Attempt) -> float:
        """Return the relative error of the gradient that the runner's last attempt has left.

        Of several optimizers the worst counts, as a small gradient's error would vanish in a sum.
        """
        gradient = runner.trainable.own_gradients()
        divisor = _mean_divisor(attempt)
        return max(
            agreement.relative_error(gradient[own], self.gradient[own], divisor)
            for own in optimizers.spans(runner.trainable.optimizer)
        )


class GradientErrors(NamedTuple):
    """Each precision's relative error, infinite if it fails, and the error that still agrees."""

    errors: dict[str, float]
    tolerance: float
    reference: Reference
    out_of_memory: list[str]
    """The precisions whose error is infinite because their pass did not fit."""

    @property
    def failed(self) -> set[str]:
        """The precisions that gave no finite gradient."""
        return {name for name, error in self.errors.items() if math.isinf(error)}

    @property
    def is_in_doubt(self) -> bool:
        """Whether a precision disagrees in a noisy model, as it may by chance."""
        is_noisy = self.tolerance > GRADIENT_TOLERANCE
        return is_noisy and any(self.tolerance < error < math.inf for error in self.errors.values())


def mean_gradient_on_host(runner: Runner, attempt: Attempt) -> agreement.Gradient:
    """Copy the gradient of the last attempt's mean loss to the host, for each parameter."""
    divisor = _mean_divisor(attempt)
    return [
        None if gradient is None else gradient.cpu() / divisor
        for gradient in runner.trainable.own_gradients()
    ]


def _mean_divisor(attempt: Attempt) -> float:
    return attempt.factor * (attempt.count or 1)


def attempt_at_finite_scale(
    runner: Runner, micro_batches: Sequence[MicroBatch], config: PassConfig
) -> tuple[Attempt, float]:
    """Return a pass at the highest loss scale that works, as in a real step, and that scale."""

    def attempt_at(scale: float) -> Attempt:
        return runner.attempt(micro_batches, replace(config, scale=scale))

    attempt = attempt_at(config.scale)
    gradient_overflowed = attempt.forward_ok and not attempt.ok
    if not gradient_overflowed or not runner.loss_scale(config):
        return attempt, config.scale
    finite_scale = scaling.highest_finite(config.scale, lambda scale: attempt_at(scale).ok)
    scale = finite_scale or scaling.FLOOR
    return attempt_at(scale), scale


def reference_gradient(
    runner: Runner, micro_batches: Sequence[MicroBatch], config: PassConfig
) -> Reference | None:
    """Compute the gradient in fp32, without fast paths or dropout. ``None`` if that fails."""
    with agreement.without_dropout(runner.model):
        attempt = runner.attempt(micro_batches, config.reference())
        # Half precision may win by memory alone, and fewer examples will do for a comparison.
        while attempt.out_of_memory_on:
            micro_batches = split(micro_batches[0], runner.split)[:1]
            if not micro_batches:
                return None
            attempt = runner.attempt(micro_batches, config.reference())
    has_dropout = attempt.error is not None
    if has_dropout:  # as when the model recomputes a block, where dropout cannot be turned off
        attempt = runner.attempt(micro_batches, config.reference())
    if not attempt.ok:
        return None
    return Reference(micro_batches, mean_gradient_on_host(runner, attempt), has_dropout)


def compare(runner: Runner, reference: Reference, config: PassConfig) -> tuple[Attempt, float]:
    """Run a pass, and return it with its gradient's relative error, infinite if it fails."""
    attempt, _ = attempt_at_finite_scale(runner, reference.micro_batches, config)
    if not attempt.ok:
        return attempt, math.inf
    return attempt, reference.error_of(runner, attempt)


def gradient_errors(
    runner: Runner,
    micro_batches: Sequence[MicroBatch],
    config: PassConfig,
    precisions: Sequence[str],
    spares: Iterable[MicroBatch] = (),
) -> GradientErrors | None:
    """Compare each precision with fp32, with dropout off. ``None`` if fp32 itself fails.

    A noisy model's error varies widely with the utterance, and with the seed, which still picks its
    masks and its dropped layers. So each error is a median, to which up to six draws are added
    while a precision disagrees. Each has another seed, and they take the ``spares`` in turn.
    """
    result = _errors_of_one_draw(runner, micro_batches, config, precisions)
    if result is None:
        return None
    draws = [result]
    spare_samples = ([spare] for spare in spares)
    samples = itertools.cycle(itertools.chain(spare_samples, [micro_batches]))
    for draw in LATER_DRAWS:
        if not result.is_in_doubt:
            break
        later = _errors_of_one_draw(runner, _reseeded(next(samples), draw), config, precisions)
        if later is None or not later.failed <= result.failed:
            continue  # an overflow or a lack of memory says nothing of rounding
        draws = _sharing_calmest_reference([*draws, later])
        result = _median(draws)
    return result


def _sharing_calmest_reference(draws: Sequence[GradientErrors]) -> list[GradientErrors]:
    """Free all references but that with the least errors, which fast paths are held against."""
    calmest = min(draws, key=lambda draw: sorted(draw.errors.values(), reverse=True))
    return [draw._replace(reference=calmest.reference) for draw in draws]


def _median(draws: Sequence[GradientErrors]) -> GradientErrors:
    first = draws[0]
    return first._replace(
        errors={name: median_high(draw.errors[name] for draw in draws) for name in first.errors},
        tolerance=median_high(draw.tolerance for draw in draws),
    )


def _reseeded(micro_batches: Sequence[MicroBatch], draw: int) -> list[MicroBatch]:
    return [replace(part, key=(*part.key, draw)) for part in micro_batches]


def _errors_of_one_draw(
    runner: Runner,
    micro_batches: Sequence[MicroBatch],
    config: PassConfig,
    precisions: Sequence[str],
) -> GradientErrors | None:
    reference = reference_gradient(runner, micro_batches, config)
    if reference is None:
        return None
    errors = {}
    out_of_memory = []
    with reference.same_dropout(runner):
        for precision in precisions:
            attempt, error = compare(runner, reference, config.with_precision(precision))
            errors[precision] = error
            if attempt.out_of_memory_on:
                out_of_memory.append(precision)

    tolerance = GRADIENT_TOLERANCE
    if any(tolerance < error < math.inf for error in errors.values()):
        noise = _own_noise(runner, reference, config)
        tolerance = min(max(tolerance, _SHARE_OF_NOISE_TOLERATED * noise), _MAX_TOLERANCE)
    return GradientErrors(errors, tolerance, reference, out_of_memory)


def _own_noise(runner: Runner, reference: Reference, config: PassConfig) -> float:
    """Measure how far the model's own randomness moves its gradient, in fp32."""
    attempt = runner.attempt(_reseeded(reference.micro_batches, _NOISE_DRAW), config.reference())
    if not attempt.ok:
        return 0.0
    return reference.error_of(runner, attempt)
