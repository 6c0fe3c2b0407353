"""Why a pass failed, found by replaying it on this process alone, and what to do about it.

The cheap explanations come first: memory, the loss scale, a fast path. Then a replay in fp32
decides. If that fails too, the user's code, the data or the weights are at fault. If it does not,
mixed precision is, and some modules get pinned to fp32.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from halfstep.engine.autotune import fast_path_trial, path_rules
from halfstep.engine.autotune.path_agreement import Refusal, describe_failure
from halfstep.engine.events import PendingEvent
from halfstep.engine.recovery import bad_data
from halfstep.engine.recovery.bad_batches import SavedBatch
from halfstep.engine.recovery.fp32_checks import Anchor, attempt_in_fp32, check_weights
from halfstep.engine.recovery.pinning import PinReason, PinSearch
from halfstep.engine.recovery.verdict import Verdict
from halfstep.engine.run.state import LossHistory
from halfstep.engine.step.activation_checkpointing import find_blocks
from halfstep.engine.step.attempt import Attempt
from halfstep.engine.step.micro_batches import (
    MicroBatch,
    WeightedRows,
    list_names,
    rejoin,
    reweighted,
    split,
)
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.engine.step.training_pass import TrainingPass
from halfstep.precision import scaling
from halfstep.precision.agreement import without_dropout
from halfstep.precision.formats import HALF_DTYPES
from halfstep.runtime import fast_paths, trees
from halfstep.runtime.cuda import graphs
from halfstep.runtime.cuda.fixed_shapes import FIXED_SHAPES
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.cuda.kernels import OPTIONAL_PATHS, TRITON
from halfstep.runtime.errors import UsageError, first_line

_SIZE_AFTER_OUT_OF_MEMORY = 0.75
"""The new limit on micro-batches, as a share of the one that did not fit."""


@dataclass
class Triage:
    """Examines the failed passes of one step. It never talks to other processes."""

    runner: Runner
    history: LossHistory
    anchor: Anchor | None
    micro_batches: list[MicroBatch]
    """What is left to train on. Examining a pass may take examples out."""
    save_bad_batch: Callable[[list[MicroBatch]], SavedBatch | None]
    user_error: Exception | None = None
    """An error of the user's code, to be raised once the other processes have heard of it."""
    has_examined_hidden_overflow: bool = False
    _too_large: MicroBatch | None = None
    """The last micro-batch that was split for lack of memory."""

    def examine(self, training_pass: TrainingPass) -> Verdict:
        """Propose how to replay the step. A process that did not fail proposes no change."""
        error = training_pass.attempt.error
        if not isinstance(error, UsageError):
            try:
                return self._examine(training_pass)
            except UsageError as in_a_replay:
                error = in_a_replay
        self.user_error = error
        return Verdict(training_pass.config, error=first_line(error))

    def _examine(self, training_pass: TrainingPass) -> Verdict:
        micro_batches = training_pass.micro_batches
        config = training_pass.config
        if training_pass.wrongly_split:  # the runner has learnt that the parts need weights
            weights = self._describe_weights(self._too_large) if self._too_large else ""
            return Verdict(config, [PendingEvent("split", weights)] if weights else [])
        if not training_pass.needs_recovery:
            return Verdict(config)
        if training_pass.attempt.ok:
            return self._examine_hidden_overflow(micro_batches, config)
        return self._examine_failure(training_pass.attempt, micro_batches, config)

    def _examine_failure(
        self, failed: Attempt, micro_batches: list[MicroBatch], config: PassConfig
    ) -> Verdict:
        too_large = failed.out_of_memory_on
        # If it cannot be split, a fast path's memory is the next thing to give up.
        if too_large and (not config.paths or split(too_large, self.runner.split_rule)):
            return self._save_memory(too_large, micro_batches, config)
        if failed.forward_ok and self.runner.loss_scale(config) is not None:
            verdict = self._lower_loss_scale(micro_batches, config)
            if verdict:
                return verdict
        if config.paths:
            return self._drop_fast_paths(failed, micro_batches, config)

        in_fp32 = failed
        if config.precision != "fp32":
            in_fp32, micro_batches = attempt_in_fp32(self.runner, micro_batches, config)
        if in_fp32.error:
            return self._examine_error(in_fp32.error, in_fp32.raised_on, micro_batches, config)
        if in_fp32.out_of_memory_on:
            return self._save_memory(in_fp32.out_of_memory_on, micro_batches, config)
        if not in_fp32.ok:
            return self._blame_weights_or_data(micro_batches, config)

        # Values that overflow because the loss is exploding are no reason to pin a module.
        if self.history.streak and self.history.exploded(in_fp32.loss):
            check = check_weights(self.runner, self.history, self.anchor, config)
            if check.divergence:
                return Verdict(config, divergence=check.divergence)
        return self._pin_modules(micro_batches, config)

    def _examine_hidden_overflow(
        self, micro_batches: list[MicroBatch], config: PassConfig
    ) -> Verdict:
        """Pin modules if an overflow did harm in a pass that still came out finite."""
        self.has_examined_hidden_overflow = True
        in_fp32, fitting = attempt_in_fp32(self.runner, micro_batches, config)
        if not in_fp32.ok:
            return Verdict(config)
        # With the same padding, it draws the dropout masks that overflowed.
        same_shapes = config.with_paths(*config.paths & {FIXED_SHAPES.name})
        return _with_paths_of(config, self._pin_modules(fitting, same_shapes))

    def _save_memory(
        self, too_large: MicroBatch, micro_batches: list[MicroBatch], config: PassConfig
    ) -> Verdict:
        """Split the micro-batch, or else turn on activation checkpointing, or else leave it out."""
        runner = self.runner
        if split(too_large, runner.split_rule):
            elements = trees.element_count(too_large.inputs)
            max_elements = max(int(elements * _SIZE_AFTER_OUT_OF_MEMORY), 1)
            message = (
                "Out of memory, so the step was split and replayed; from now on micro-batches "
                f"of more than {max_elements:,} elements are split first."
            )
            events = [PendingEvent("memory", message, {"max_elements": max_elements})]
            self._too_large = too_large
            weights = self._describe_weights(too_large)
            if weights:
                events.append(PendingEvent("split", weights))
            return Verdict(replace(config, max_elements=max_elements), events)

        names = list_names([too_large])
        if runner.can_recompute and not config.recompute and find_blocks(runner.model):
            message = f"Out of memory on {names} alone, so activation checkpointing is now on."
            details = {"activation_checkpointing": True, "too_large": too_large.names()}
            event = PendingEvent("memory", message, details)
            return Verdict(replace(config, recompute=True, max_elements=None), [event])

        self._leave_out(too_large, micro_batches)
        obstacle = self._why_not_split(too_large)
        remedy = f"; {obstacle}" if obstacle else ""
        message = f"Out of memory on {names} alone, which was left out{remedy}."
        return Verdict(config, [PendingEvent("memory", message, {"examples": too_large.names()})])

    def _describe_weights(self, micro_batch: MicroBatch) -> str:
        """Say what a loss that is a bare tensor was taken for."""
        rule = self.runner.split_rule
        weighting = rule.weighting(micro_batch) if isinstance(rule, WeightedRows) else None
        if weighting is None:
            return ""
        if weighting.is_exact:
            return f"The loss was found to be {weighting.description}, and its parts count so."
        message = f"The loss is weighted as {weighting.description}, which fits it only roughly."
        if self.runner.can_declare_sums:
            message += " Return Loss(total, count) to say how its parts add up."
        return message

    def _why_not_split(self, micro_batch: MicroBatch) -> str | None:
        """Say what to change so that it can be split. ``None`` if nothing would help."""
        runner = self.runner
        if not runner.split or len(micro_batch.original_rows) == 1:
            return None
        if micro_batch.parts.refusal:
            return f"{micro_batch.parts.refusal}. {bad_data.SPLIT_REMEDY}"
        if runner.split == "rows" and micro_batch.parts.count is None:
            return f"its tensors do not show which example is which. {bad_data.SPLIT_REMEDY}"
        if runner.forward_backward.returns_sums is False:
            cause = "the losses of its parts were not found to add up to its own"
            if not runner.can_declare_sums:
                return f"{cause}. Use a smaller batch size"
            return (
                f"{cause}. If its examples are independent, a batch can be split if the loss is a "
                "Loss(total, count)"
            )
        return None

    def _lower_loss_scale(
        self, micro_batches: list[MicroBatch], config: PassConfig
    ) -> Verdict | None:
        """Find the highest loss scale with a finite gradient. ``None`` if there is none."""

        def is_finite(scale: float) -> bool:
            return self.runner.attempt(micro_batches, replace(config, scale=scale)).ok

        scale = scaling.highest_finite(config.scale, is_finite)
        if scale is None:
            return None
        message = (
            f"The gradients overflowed at loss scale {config.scale:g}, "
            f"so the same batch was replayed at {scale:g}."
        )
        details = {"scale": scale, "overflowed_scale": config.scale}
        return Verdict(replace(config, scale=scale), [PendingEvent("overflow", message, details)])

    def _drop_fast_paths(
        self, failed: Attempt, micro_batches: list[MicroBatch], config: PassConfig
    ) -> Verdict:
        """Drop the paths at fault. If the reference implementation fails too, examine that."""
        without_paths = config.without_paths()
        reference = self.runner.attempt(micro_batches, without_paths)
        if not reference.ok:
            verdict = self._examine_failure(reference, micro_batches, without_paths)
            return _with_paths_of(config, verdict)

        if failed.completed:
            pinning = self._pin_for_other_dropout_masks(micro_batches, config)
            if pinning:
                return pinning

        if fast_paths.are_chosen_by_rule(self.runner.device):
            # Without fixed shapes a CPU would compile at every step, and alone they only cost.
            refusal = Refusal.of_failure(sorted(config.paths), failed)
            return Verdict(without_paths, [refusal.event()])

        kept: list[str] = []
        events = []
        for name in path_rules.in_order(sorted(config.paths)):
            if name == GRAPHS.name and FIXED_SHAPES.name in config.paths - set(kept):
                continue
            if name in OPTIONAL_PATHS and TRITON.name not in kept:
                continue
            candidate = config.with_paths(*kept, name)
            if candidate.paths == config.paths:
                attempt = failed  # all the others work, so this is the pass that failed
            else:
                attempt = self.runner.attempt(micro_batches, candidate)
            if attempt.ok:
                kept.append(name)
            else:
                reason = describe_failure(attempt)
                events.append(fast_path_trial.refusal_event(name, reason))
        if GRAPHS.name in config.paths - set(kept):
            kept = path_rules.without(kept, GRAPHS.name)
        graphs.release()
        self.runner.undo()  # a later loss's graph needs what the last pass left in their memory
        config = config.with_paths(*kept)
        if failed.out_of_memory_on:  # the micro-batches had shrunk for the dropped path's sake
            config = replace(config, max_elements=None)
        return Verdict(config, events)

    def _pin_for_other_dropout_masks(
        self, micro_batches: list[MicroBatch], config: PassConfig
    ) -> Verdict | None:
        """Pin modules if the reference implementation has escaped an overflow by luck alone.

        Padded shapes and fused kernels draw other dropout masks than it does. So the search runs
        eagerly with those same paths. ``None`` if the paths are at fault after all.
        """
        if config.precision not in HALF_DTYPES:
            return None
        eager = config.without_path(GRAPHS.name)
        if self.runner.attempt(micro_batches, eager).ok:
            return None
        with without_dropout(self.runner.model):
            if not self.runner.attempt(micro_batches, eager).ok:
                return None
        pins = PinSearch(self.runner, micro_batches, eager).run()
        if not pins:
            return None
        self.micro_batches = micro_batches
        return _with_pins(config, pins)

    def _examine_error(
        self,
        error: Exception,
        raised_on: MicroBatch | None,
        micro_batches: list[MicroBatch],
        config: PassConfig,
    ) -> Verdict:
        """Blame an error in fp32 on our checkpointing or splitting, or else on the user's code."""
        cause = first_line(error)
        without_recompute = replace(config, recompute=False)

        def raises(batches: list[MicroBatch]) -> bool:
            attempt = self.runner.attempt(batches, without_recompute.with_precision("fp32"))
            return attempt.error is not None

        if config.recompute and not raises(micro_batches):
            self.runner.can_recompute = False
            message = f'This model cannot be recomputed ("{cause}"), so checkpointing is off.'
            details = {"activation_checkpointing": False, "error": cause}
            return Verdict(without_recompute, [PendingEvent("memory", message, details)])

        if raised_on and raised_on.is_single_row and not raises([raised_on.first_row_twice()]):
            self._leave_out(raised_on, micro_batches)
            names = raised_on.names()
            message = f'{names[0]} cannot train alone ("{cause}"), so it was left out too.'
            details = {"examples": names, "error": cause}
            return Verdict(config, [PendingEvent("split", message, details)])
        if raised_on and raised_on.rows:
            return self._give_up_splitting(raised_on, cause, micro_batches, config)

        if raised_on and len(raised_on.key) > 1:
            error.add_note("It was raised on a part that the function given as split= had made.")
        self.user_error = error
        return Verdict(config, error=f"{type(error).__name__}: {cause}")

    def _give_up_splitting(
        self, part: MicroBatch, cause: str, micro_batches: list[MicroBatch], config: PassConfig
    ) -> Verdict:
        """Go back to the whole batch, which shows whether the error is the user's after all."""
        part.parts.refusal = f'a part of it raises "{cause}"'
        siblings = [other for other in micro_batches if other.parts is part.parts]
        self.micro_batches = [other for other in micro_batches if other not in siblings]
        rejoined = rejoin(siblings)
        if rejoined.rows is None:
            self.micro_batches.append(rejoined)
            self.micro_batches.sort(key=lambda micro_batch: micro_batch.key)
            outcome = "it was replayed whole"
            config = replace(config, max_elements=None)
        else:
            outcome = "its sound examples were left out too"
        message = (
            f"The batch cannot be split, since {part.parts.refusal}, so {outcome}. "
            f"{bad_data.SPLIT_REMEDY}."
        )
        return Verdict(config, [PendingEvent("split", message, {"error": cause})])

    def _blame_weights_or_data(
        self, micro_batches: list[MicroBatch], config: PassConfig
    ) -> Verdict:
        """Blame a pass that is not finite in fp32 on the weights, or else on its examples."""
        check = check_weights(self.runner, self.history, self.anchor, config)
        if check.divergence:
            return Verdict(config, divergence=check.divergence)
        if check.anchor_is_nan:
            self.micro_batches = []
            message = (
                "The loss is not finite in fp32, even on a batch that trained before, which "
                "points to divergence; the batch was skipped."
            )
            return Verdict(config, [PendingEvent("divergence", message, {"fatal": False})])

        found = bad_data.separate(self.runner, micro_batches, config)
        self.micro_batches = found.good
        self.runner.undo()  # the weights are saved with the buffers that the step began with
        saved = self.save_bad_batch(micro_batches)
        return Verdict(config, [bad_data.event(found, micro_batches, saved)])

    def _pin_modules(self, micro_batches: list[MicroBatch], config: PassConfig) -> Verdict:
        """Hold the modules at fault in fp32, or the whole model if no pin helps."""
        self.micro_batches = micro_batches
        pins = None
        if config.precision in HALF_DTYPES:
            pins = PinSearch(self.runner, micro_batches, config).run()
        if pins is None:
            message = (
                f"This step is not finite in {config.precision}, whichever modules are held in "
                "fp32, so the run goes on in fp32."
            )
            details = {"precision": "fp32", "failed_precision": config.precision}
            event = PendingEvent("precision", message, details)
            return Verdict(config.with_precision("fp32"), [event])
        return _with_pins(config, pins)

    def _leave_out(self, unwanted: MicroBatch, micro_batches: list[MicroBatch]) -> None:
        rest = [other for other in micro_batches if other is not unwanted]
        self.micro_batches = reweighted(rest)


def _with_pins(config: PassConfig, pins: Mapping[str, PinReason]) -> Verdict:
    events = [reason.event(pin) for pin, reason in pins.items()]
    return Verdict(config.with_pins(config.pins | set(pins)), events)


def _with_paths_of(config: PassConfig, verdict: Verdict) -> Verdict:
    """Turn the fast paths back on in a verdict that was reached without them."""
    return replace(verdict, config=verdict.config.with_paths(*config.paths))
