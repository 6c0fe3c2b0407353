"""The precision trial, the loss scale, fp16's headroom, and the modules that are pinned to fp32."""

from dataclasses import dataclass
from typing import NamedTuple

from halfstep.report.analysis import phrases, speed
from halfstep.report.analysis.event_kinds import Tone
from halfstep.report.analysis.record import Record
from halfstep.report.analysis.thresholds import LOW_HEADROOM
from halfstep.report.analysis.trial import Trial, trial_of
from halfstep.report.html import axes
from halfstep.report.html.chart import Chart, chart
from halfstep.report.html.marks import marks_of
from halfstep.report.html.sections.curves import curve

_REJECTIONS = {
    "disagrees": "disagrees",
    "out_of_memory": "runs out of memory",
    "not_finite": "fails or is not finite",
}


class Outcome(NamedTuple):
    """What became of a precision in the trial. With a tone, it is shown as a badge."""

    label: str
    tone: Tone | None = None


@dataclass(frozen=True, kw_only=True)
class TrialRow:
    """One precision's figures in the trial. Those that were not measured are ``None``."""

    precision: str
    outcome: Outcome
    seconds: float | None
    speedup: float | None
    gradient_error: float | None
    gflops: float | None


class TrialTable(NamedTuple):
    """The trial's figures, and what the run said about it."""

    rows: list[TrialRow]
    tolerance: float | None
    message: str


class RequestedPrecision(NamedTuple):
    """A precision that the user asked for in place of a trial, and what the run said it costs."""

    name: str
    costs: list[str]


class Pin(NamedTuple):
    """A module that was moved to fp32."""

    module: str
    step: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class PrecisionView:
    """The section "Precision"."""

    trial: TrialTable | None
    requested: RequestedPrecision | None
    charts: list[Chart]
    pins: list[Pin]
    is_fp16: bool
    """If so, it is worth saying that no module is pinned."""


def view(run: Record) -> PrecisionView | None:
    """Return the section, unless nothing is known about the run's precision."""
    trial = trial_of(run)
    requested = _requested_precision(run)
    charts = list(filter(None, [_loss_scale_chart(run), _headroom_chart(run)]))
    pins = [
        Pin(module=phrases.module(name), step=event.step, reason=event.message)
        for name, event in run.events.pins.items()
    ]
    is_fp16 = run.precision == "fp16"
    if not (trial or requested or charts or pins or is_fp16):
        return None
    return PrecisionView(
        trial=None if trial is None else _trial_table(trial),
        requested=requested,
        charts=charts,
        pins=pins,
        is_fp16=is_fp16,
    )


def _requested_precision(run: Record) -> RequestedPrecision | None:
    precision = run.checkpoint_state.get("asked_precision") or run.options.get("precision")
    if precision in (None, "auto"):
        return None
    return RequestedPrecision(name=str(precision), costs=speed.speed_messages(run))


def _trial_table(trial: Trial) -> TrialTable:
    precisions = dict.fromkeys([*trial.gflops, *trial.seconds])
    rows = [
        TrialRow(
            precision=precision,
            outcome=_outcome(trial, precision),
            seconds=trial.seconds.get(precision),
            speedup=trial.speedup(precision),
            gradient_error=trial.gradient_errors.get(precision),
            gflops=trial.gflops.get(precision),
        )
        for precision in precisions
    ]
    return TrialTable(rows=rows, tolerance=trial.tolerance, message=trial.message)


def _outcome(trial: Trial, precision: str) -> Outcome:
    if precision == trial.chosen:
        return Outcome("chosen", tone="good")
    if precision in trial.rejected:
        reason = trial.rejected[precision]
        return Outcome(_REJECTIONS.get(reason, reason), tone="warn")
    if precision not in trial.seconds:
        return Outcome("not tried")
    if trial.seconds[precision] > trial.seconds.get(trial.chosen, 0):
        return Outcome("slower")
    return Outcome("not clearly faster")


def _loss_scale_chart(run: Record) -> Chart | None:
    return chart(
        "Loss scale",
        curve(run, "loss_scale"),
        x_max=run.metrics.step,
        y_axis=axes.powers_of_two,
        marks=marks_of(run, kinds=("overflow", "underflow")),
        caption=(
            "The loss is multiplied by this so that small gradients survive in fp16. It falls at "
            "an overflow, and doubles after a long stretch without one."
        ),
    )


def _headroom_chart(run: Record) -> Chart | None:
    caption = (
        "How many times the largest value could grow before it overflows. "
        f"Under {LOW_HEADROOM:g} is tight."
    )
    underflow_shares = run.metrics.per_step.get("underflow_share")
    if underflow_shares:
        worst = phrases.share(underflow_shares.highs.max())
        caption += f" At most {worst} of the gradients were close to underflow."
    return chart(
        "Headroom in fp16",
        curve(run, "headroom"),
        x_max=run.metrics.step,
        marks=marks_of(run, kinds=("headroom", "precision")),
        caption=caption,
    )
