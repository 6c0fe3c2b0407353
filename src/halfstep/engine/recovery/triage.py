"""Why a pass failed, found by replaying it on this process alone, and what to do about it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from halfstep.engine.autotune.fast_path_trial import failure
from halfstep.engine.recovery.pinning import PinSearch
from halfstep.engine.run.state import LossHistory
from halfstep.engine.step import micro_batches as cutting
from halfstep.engine.step.activation_checkpointing import blocks
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.runner import Attempt, PassConfig, Runner
from halfstep.precision import scaling
from halfstep.precision.formats import HALF, describe_pin
from halfstep.runtime import fast_paths, trees
from halfstep.runtime.cuda import graphs
from halfstep.runtime.errors import first_line

Note = tuple[str, str, dict[str, Any]]
"""An event's kind, message and details."""

_SHRINK = 0.75


@dataclass
class Verdict:
    """One process's proposal. It holds no tensors, since it is sent to the others."""

    choices: PassConfig
    notes: list[Note] = field(default_factory=list)
    divergence: str | None = None
    error: str | None = None


@dataclass
class Anchor:
    """The last batch that trained well. If it now scores badly, the weights are to blame."""

    pieces: list[MicroBatch]
    loss: float


@dataclass
class Triage:
    """Lives for one step. ``pieces`` is what is left to train on."""

    runner: Runner
    history: LossHistory
    anchor: Anchor | None
    pieces: list[MicroBatch]
    keep_failure: Callable[[list[MicroBatch]], str] = lambda _: ""
    """Saves a bad batch, and says how to reproduce its failure."""
    error: Exception | None = None
    _anchor_loss: float | None = None

    def cut(self, choices: PassConfig) -> list[MicroBatch]:
        return cutting.within(self.pieces, self.runner.split_rule, choices.max_elements)

    def judge(self, failed: Attempt, pieces: list[MicroBatch], choices: PassConfig) -> Verdict:
        if (big := failed.too_big) and (
            not choices.paths or cutting.split(big, self.runner.split_rule)
        ):
            return self._memory(big, pieces, choices)
        precision = choices.numerics.precision
        scaled = self.runner.scale_of(choices) is not None
        if scaled and failed.forward_ok and (verdict := self._overflow(pieces, choices)):
            return verdict
        if choices.paths:
            return self._fast_paths(failed, pieces, choices)

        exact = failed
        if precision != "fp32":
            exact, pieces = self._in_fp32(pieces, choices)
        if exact.error and (verdict := self._our_own_doing(exact, pieces, choices)):
            return verdict
        if exact.error:
            self.error = exact.error
            return Verdict(
                choices, error=f"{type(exact.error).__name__}: {first_line(exact.error)}"
            )
        if exact.too_big:
            return self._memory(exact.too_big, pieces, choices)
        if not exact.ok:
            return self._data(pieces, choices)
        exploding = self.history.streak and self.history.exploded(exact.loss)
        if exploding and (reason := self.divergence(choices)):
            return Verdict(choices, divergence=reason)
        return self._precision(pieces, choices)

    def _fast_paths(
        self, failed: Attempt, pieces: list[MicroBatch], choices: PassConfig
    ) -> Verdict:
        """Drop the path that is at fault. If the plain code fails too, that is what is judged."""
        if not (plain := self.runner.attempt(pieces, choices.taking())).ok:
            return _keeping_paths(self.judge(plain, pieces, choices.taking()), choices)
        kept, notes = list[str](), list[Note]()
        for name in sorted(choices.paths):
            is_last_suspect = {*kept, name} == choices.paths
            tried = choices.taking(*kept, name)
            if (attempt := failed if is_last_suspect else self.runner.attempt(pieces, tried)).ok:
                kept.append(name)
            else:
                notes.append(("speed", fast_paths.refusal(name, failure(attempt)), {"path": name}))
        graphs.release()
        budget = None if failed.too_big else choices.max_elements  # it shrank for the path's sake
        return Verdict(replace(choices.taking(*kept), max_elements=budget), notes)

    def _our_own_doing(
        self, failed: Attempt, pieces: list[MicroBatch], choices: PassConfig
    ) -> Verdict | None:
        """An error that comes of recomputing or of splitting is no fault of the user's."""
        assert failed.error is not None
        cause, piece = first_line(failed.error), failed.raised_on
        plain = replace(choices, recompute=False)
        if choices.recompute and not self.runner.attempt(pieces, plain.at("fp32")).error:
            self.runner.can_recompute = False
            message = f'This model cannot be recomputed ("{cause}"), so checkpointing is off.'
            return Verdict(plain, [("memory", message, {"activation_checkpointing": False})])
        lone = piece is not None and piece.rows is not None and len(piece.rows) == 1
        if piece and lone and not self.runner.attempt([piece.take([0, 0])], plain.at("fp32")).error:
            self.pieces = [other for other in pieces if other is not piece]
            message = f'{piece.names()[0]} cannot train alone ("{cause}"), so it was left out too.'
            return Verdict(choices, [("data", message, {"examples": piece.names()})])
        return None

    def swallowed_overflow(self, pieces: list[MicroBatch], choices: PassConfig) -> Verdict:
        """The step is finite, though a value overflowed on the way. Pin if that did harm."""
        exact, fitting = self._in_fp32(pieces, choices)
        if not exact.ok:
            return Verdict(choices)
        return _keeping_paths(self._precision(fitting, choices.taking()), choices)

    def _in_fp32(
        self, pieces: list[MicroBatch], choices: PassConfig
    ) -> tuple[Attempt, list[MicroBatch]]:
        """A batch that was sized for half precision may have to be split to run in fp32."""
        while True:
            attempt = self.runner.attempt(pieces, choices.taking().at("fp32"))
            if not attempt.too_big:
                return attempt, pieces
            if not (smaller := cutting.split(attempt.too_big, self.runner.split_rule)):
                return attempt, pieces
            at = pieces.index(attempt.too_big)
            pieces = [*pieces[:at], *smaller, *pieces[at + 1 :]]

    def _overflow(self, pieces: list[MicroBatch], choices: PassConfig) -> Verdict | None:
        def is_finite(scale: float) -> bool:
            return self.runner.attempt(pieces, replace(choices, scale=scale)).ok

        if (scale := scaling.highest_finite(choices.scale, is_finite)) is None:
            return None
        message = (
            f"The gradients overflowed at loss scale {choices.scale:g}, "
            f"so the same batch was replayed at {scale:g}."
        )
        return Verdict(replace(choices, scale=scale), [("overflow", message, {"scale": scale})])

    def _precision(self, pieces: list[MicroBatch], choices: PassConfig) -> Verdict:
        self.pieces, precision = pieces, choices.numerics.precision
        found = PinSearch(self.runner, pieces, choices).run() if precision in HALF else None
        if found is None:
            message = f"No pin makes this step finite in {precision}, so the run goes on in fp32."
            return Verdict(choices.at("fp32"), [("precision", message, {})])
        notes: list[Note] = []
        for pin, reason in found.items():
            which = "it" if describe_pin(pin) in reason else describe_pin(pin)
            message = f"The operation {reason}, so {which} is now pinned to fp32."
            notes.append(("precision", message, {"module": pin}))
        return Verdict(choices.pinning(choices.numerics.pins | set(found)), notes)

    def divergence(self, choices: PassConfig) -> str | None:
        """Why the weights count as ruined, if they do."""
        if not self.runner.weights_are_finite():
            return "the weights are no longer finite"
        if self.anchor is None:
            return None
        replay, _ = self._in_fp32(self.anchor.pieces, choices)
        if replay.error or replay.too_big:
            return None
        self._anchor_loss, before = replay.loss, self.anchor.loss
        # With no rise before it, a NaN may come from outside the weights, and pass.
        proven = math.isfinite(replay.loss) or self.history.streak
        if proven and self.history.exploded(replay.loss, before):
            return f"a batch whose loss was {before:.3g} now gives {replay.loss:.3g}, in fp32 too"
        return None

    def _data(self, pieces: list[MicroBatch], choices: PassConfig) -> Verdict:
        if reason := self.divergence(choices):
            return Verdict(choices, divergence=reason)
        if self._anchor_loss is not None and math.isnan(self._anchor_loss):
            self.pieces = []
            message = (
                "The loss is not finite in fp32, even on a batch that trained before, which "
                "points to divergence; the batch was skipped."
            )
            return Verdict(choices, [("divergence", message, {"fatal": False})])

        def passes(piece: MicroBatch) -> bool:
            return self.runner.attempt([piece], choices.at("fp32")).ok

        self.pieces, guilty = [], []
        for piece in pieces:
            if len(pieces) > 1 and passes(piece):
                self.pieces.append(piece)
            else:
                innocent, bad = cutting.find_guilty(piece, self.runner.split_rule, passes)
                self.pieces += innocent
                guilty += bad
        if not guilty:  # only their sum overflows
            self.pieces, guilty = [], pieces
        inputs = [x for piece in guilty for x in trees.tensors(piece.batch)]
        cause = "loss or gradient is not finite even in fp32"
        if any(x.isnan().any() or x.isposinf().any() for x in inputs if x.is_floating_point()):
            cause = "input holds NaN or infinite values"
        outcome = "the rest of the batch was trained on" if self.pieces else "it was skipped"
        message = f"Bad data in {cutting.list_names(guilty)}: the {cause}; {outcome}."
        self.runner.undo()  # the weights are saved with the buffers that the step began with
        message += self.keep_failure(pieces)
        names = [name for piece in guilty for name in piece.names()]
        share = _examples(guilty) / _examples(pieces)
        return Verdict(choices, [("data", message, {"examples": names, "share": share})])

    def _memory(self, piece: MicroBatch, pieces: list[MicroBatch], choices: PassConfig) -> Verdict:
        if cutting.split(piece, self.runner.split_rule):
            budget = max(int(trees.element_count(piece.batch) * _SHRINK), 1)
            message = (
                "Out of memory, so the step was split and replayed; from now on micro-batches "
                f"of more than {budget:,} elements are split first."
            )
            note = ("memory", message, {"max_elements": budget})
            return Verdict(replace(choices, max_elements=budget), [note])
        names = cutting.list_names([piece])
        if self.runner.can_recompute and not choices.recompute and blocks(self.runner.model):
            message = f"Out of memory on {names} alone, so activation checkpointing is now on."
            note = ("memory", message, {"activation_checkpointing": True})
            return Verdict(replace(choices, recompute=True, max_elements=None), [note])
        self.pieces = [other for other in pieces if other is not piece]
        remedy = "" if self.runner.split_rule else "; a batch can be split if the loss is a Loss"
        message = f"Out of memory on {names} alone, which was left out{remedy}."
        return Verdict(choices, [("memory", message, {"examples": piece.names()})])


def _keeping_paths(verdict: Verdict, before: PassConfig) -> Verdict:
    return replace(verdict, choices=verdict.choices.taking(*before.paths))


def _examples(pieces: list[MicroBatch]) -> int:
    return sum(trees.row_count(piece.batch) or 1 for piece in pieces)


def merge(verdicts: list[Verdict], before: PassConfig) -> PassConfig:
    """The choices that satisfy every process."""
    proposed = [verdict.choices for verdict in verdicts]
    recompute = (all if before.recompute else any)(choices.recompute for choices in proposed)
    kept = before.paths.intersection(*(choices.paths for choices in proposed))
    alike = [c for c in proposed if (c.recompute, c.paths) == (recompute, kept)]
    budget = min((c.max_elements for c in alike if c.max_elements), default=None)
    merged = PassConfig(before.numerics, min(c.scale for c in proposed), recompute, budget, kept)
    merged = merged.pinning(frozenset().union(*(choices.numerics.pins for choices in proposed)))
    return merged.at("fp32") if any(c.numerics.precision == "fp32" for c in proposed) else merged
