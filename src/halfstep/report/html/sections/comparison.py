"""The parts of the page that compares several runs, apart from its charts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from halfstep.report.analysis import phrases, quality, ranking, speed, trouble
from halfstep.report.analysis.record import Record
from halfstep.report.html.chart import LegendEntry, colour_class
from halfstep.report.html.sections import setup, timing
from halfstep.report.html.sections.timing import StepTime
from halfstep.report.html.sections.verdict import Badge, Verdict, badge_of, verdict_of


@dataclass(frozen=True, kw_only=True)
class OverviewRow:
    """One run in the table at the top. A figure that is not known is empty or 0."""

    run: LegendEntry
    score: str
    score_name: str
    badge: Badge | None
    recipe: str
    precision: str
    steps: int
    seconds: float
    audio_rate: float
    problems: int


@dataclass(frozen=True, kw_only=True)
class Header:
    """The top of the page."""

    headline: str
    findings: list[str]
    rows: list[OverviewRow]


class TimingRow(NamedTuple):
    """One run in the section "Time"."""

    run: LegendEntry
    step: StepTime


class Timings(NamedTuple):
    """The section "Time"."""

    rows: list[TimingRow]
    legend: list[LegendEntry]


class Differences(NamedTuple):
    """The section "Differences"."""

    runs: list[LegendEntry]
    settings: dict[str, list[str]]
    """Each setting that differs, with its value in each run."""


class RunVerdict(NamedTuple):
    """One run in the section "Summaries"."""

    run: LegendEntry
    verdict: Verdict


def header(runs: Sequence[Record]) -> Header:
    """Return the ranking in words, and a row of key figures for each run."""
    return Header(
        headline=ranking.headline(runs),
        findings=ranking.findings(runs),
        rows=[_overview_row(index, run) for index, run in enumerate(runs)],
    )


def timings(runs: Sequence[Record]) -> Timings | None:
    """Return where each run's time goes, unless none has timed a step."""
    rows = []
    for index, run in enumerate(runs):
        step = timing.step_time(run)
        if step is not None:
            rows.append(TimingRow(_label(index, run), step))
    shown = [phase.legend for row in rows for phase in row.step.phases]
    legend = [entry for entry in timing.PHASE_LEGEND.values() if entry in shown]
    return Timings(rows=rows, legend=legend) if rows else None


def differences(runs: Sequence[Record]) -> Differences:
    """Return the settings, versions and hardware that are not the same in all runs."""
    settings = _differing([setup.settings(run) for run in runs])
    settings |= _differing([setup.machine(run) for run in runs])
    labels = [_label(index, run) for index, run in enumerate(runs)]
    return Differences(runs=labels, settings=settings)


def verdicts(runs: Sequence[Record]) -> list[RunVerdict]:
    """Return what each run's own page says at its top."""
    return [RunVerdict(_label(index, run), verdict_of(run)) for index, run in enumerate(runs)]


def _label(index: int, run: Record) -> LegendEntry:
    """Return the run's name with the colour that its curves have."""
    return LegendEntry(colour=colour_class(index), name=run.name)


def _overview_row(index: int, run: Record) -> OverviewRow:
    result = quality.result_of(run)
    return OverviewRow(
        run=_label(index, run),
        score=str(result) if result else "",
        score_name=phrases.score_name(result.key) if result else "",
        badge=badge_of(run),
        recipe=run.recipe,
        precision=run.precision,
        steps=run.metrics.step,
        seconds=run.metrics.total("step_seconds"),
        audio_rate=speed.audio_rate(run),
        problems=len(trouble.problems(run)),
    )


def _differing(descriptions: Sequence[dict[str, str]]) -> dict[str, list[str]]:
    """Return each name whose value is not the same in all descriptions, with its values."""
    names = dict.fromkeys(name for description in descriptions for name in description)
    differing = {}
    for name in names:
        values = [description.get(name, "") for description in descriptions]
        if len(set(values)) > 1:
            differing[name] = values
    return differing
