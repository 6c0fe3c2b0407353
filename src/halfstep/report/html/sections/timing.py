"""Time by phase, padding, and the length of a step over the run."""

from dataclasses import dataclass

from halfstep.report.analysis import speed
from halfstep.report.analysis.record import Record
from halfstep.report.html.chart import Chart, LegendEntry, chart, colour_class
from halfstep.report.html.sections.curves import curve

_COLOURS = {
    "forward": 0,
    "backward": 5,
    "graph": 6,
    "update": 2,
    "data": 1,
    "transfer": 4,
    "saving": 3,
    "other": 7,
}

PHASE_LEGEND = {
    phase: LegendEntry(colour=colour_class(_COLOURS[phase]), name=label)
    for phase, label in speed.PHASE_LABELS.items()
}


@dataclass(frozen=True, kw_only=True)
class Phase:
    """A phase's part of the mean step."""

    legend: LegendEntry
    seconds: float
    share: float


@dataclass(frozen=True, kw_only=True)
class StepTime:
    """Where the time of a run's mean step goes."""

    seconds: float
    phases: list[Phase]
    """Empty if the log has no times by phase."""
    padding_share: float | None


@dataclass(frozen=True, kw_only=True)
class TimingView:
    """The section "Time". A total that is not known is 0."""

    step: StepTime
    chart: Chart | None
    audio_seconds: float
    wall_seconds: float
    validation_share: float


def step_time(run: Record) -> StepTime | None:
    """Return where the time of the run's mean step goes, if a step has been timed."""
    seconds = speed.step_seconds(run)
    if not seconds:
        return None
    phases = [
        Phase(legend=PHASE_LEGEND[phase], seconds=share * seconds, share=share)
        for phase, share in speed.phase_shares(run).items()
    ]
    padding_share = run.summary.padding_share if run.summary.padding_steps else None
    return StepTime(seconds=seconds, phases=phases, padding_share=padding_share)


def view(run: Record) -> TimingView | None:
    """Return the section, if a step has been timed."""
    step = step_time(run)
    if step is None:
        return None
    return TimingView(
        step=step,
        chart=chart("Seconds per step", curve(run, "step_seconds"), x_max=run.metrics.step),
        audio_seconds=run.metrics.total("audio_seconds"),
        wall_seconds=run.summary.wall_seconds,
        validation_share=speed.validation_share(run),
    )
