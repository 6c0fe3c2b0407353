"""Charts of the loss, validation scores, learning rate, gradient norm and a user's own numbers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from halfstep.logs.journal import VALID_PREFIX
from halfstep.report.analysis import forgetting, phrases, ranking
from halfstep.report.analysis.digests import OPTIMIZER_PREFIX, PART_PREFIX
from halfstep.report.analysis.record import Record
from halfstep.report.html import axes
from halfstep.report.html.chart import Chart, Curve, chart
from halfstep.report.html.marks import Mark, marks_of

_MAIN_SCORES = ("wer", "eer", "alignment")
_SUPPORTING_SCORES = (
    "utterances",
    "words",
    "characters",
    "insertions",
    "deletions",
    "substitutions",
    "trials",
    "r",
    "score",
    forgetting.PENALTY,
)
"""Beside a main score, these are the counts behind it and the blend that picks the best model."""
_LINEAR_SCORES = ("alignment", "separation", *forgetting.MEASURES)
"""They start near zero, which a logarithmic axis would magnify."""
_PERCENTAGES = (*phrases.ERROR_RATES, *forgetting.OF_GENERAL_SPEECH, forgetting.LONG_WER)
_UNSMOOTHED = ("lr", "loss_scale", "headroom")
_MAX_CHARTS = 24
"""Of validation scores, of the loss's parts, and of a user's own numbers."""
_FAR_APART = 10
"""Runs whose peak learning rates differ by more than this factor may get a logarithmic axis."""

_VALIDATION_COLOUR = 1
_USER_COLOUR = 2
_GRADIENT_NORM = "Gradient norm before clipping"


def curve(run: Record, key: str, name: str = "", colour: int = 0) -> list[Curve]:
    """Return the curve of a key of ``metrics.jsonl``, in a list that is empty if there is none."""
    series = run.metrics.per_step.get(key) or run.metrics.logged.get(key)
    if not series:
        return []
    smooth = not key.startswith(VALID_PREFIX) and key not in _UNSMOOTHED
    return [Curve.of(series, name=name, colour=colour, smooth=smooth)]


def view(run: Record) -> list[Chart]:
    """Return the charts of one run."""
    last_step = run.metrics.step
    marks = marks_of(run)
    charts = [_loss_chart(run, marks)]

    grave_marks = [mark for mark in marks if mark.style.tone != "calm"]
    for key in _part_keys(run):
        charts.append(chart(_part_title(key), curve(run, key), x_max=last_step, marks=grave_marks))
    for key in _scores_worth_drawing(run):
        if key != "loss":  # which is drawn with the training loss
            scores = curve(run, VALID_PREFIX + key, colour=_VALIDATION_COLOUR)
            charts.append(_score_chart(key, scores, x_max=last_step, marks=grave_marks))

    learning_rates = _by_optimizer(run, "lr")
    charts.append(chart("Learning rate", learning_rates, x_max=last_step, y_axis=axes.linear))
    charts.append(chart(_GRADIENT_NORM, _by_optimizer(run, "grad_norm"), x_max=last_step))

    user_keys = [key for key in run.metrics.logged if not key.startswith(VALID_PREFIX)]
    for key in user_keys[:_MAX_CHARTS]:
        user_curve = Curve.of(run.metrics.logged[key], colour=_USER_COLOUR)
        charts.append(chart(key, [user_curve], x_max=last_step))
    return list(filter(None, charts))


def overlaid_view(runs: Sequence[Record]) -> list[Chart]:
    """Return the charts of a comparison, with a curve for each run."""
    marks: list[Mark] = []
    for run in runs:
        marks += [replace(mark, text=f"{run.name}. {mark.text}") for mark in marks_of(run)]
    charts = [chart("Training loss", _overlaid(runs, "loss"), marks=marks, wide=True)]
    for key in dict.fromkeys(key for run in runs for key in _part_keys(run)):
        charts.append(chart(_part_title(key), _overlaid(runs, key)))

    ranked = ranking.ranked(runs)
    ranked_by = ranked[0].result.key if ranked else None
    score_keys = dict.fromkeys(key for run in runs for key in _scores_worth_drawing(run))
    for key in score_keys:
        charts.append(_score_chart(key, _overlaid(runs, VALID_PREFIX + key)))
        if key == ranked_by:
            charts.append(_score_chart_by_time(runs, key))

    charts.append(_overlaid_learning_rates(runs))
    charts.append(chart(_GRADIENT_NORM, _overlaid(runs, "grad_norm")))
    charts.append(chart("Loss scale", _overlaid(runs, "loss_scale"), y_axis=axes.powers_of_two))
    return list(filter(None, charts))


def _part_keys(run: Record) -> list[str]:
    return [key for key in run.metrics.per_step if key.startswith(PART_PREFIX)][:_MAX_CHARTS]


def _part_title(key: str) -> str:
    return f"Loss: {key.removeprefix(PART_PREFIX)}"


def _by_optimizer(run: Record, figure: str) -> list[Curve]:
    """Return a curve of the figure for each named optimizer, or else the only optimizer's."""
    curves: list[Curve] = []
    for key, series in run.metrics.per_step.items():
        if key.startswith(OPTIMIZER_PREFIX) and key.endswith(f"/{figure}") and series:
            name = key.removeprefix(OPTIMIZER_PREFIX).removesuffix(f"/{figure}")
            curves.append(Curve.of(series, name, len(curves), smooth=figure not in _UNSMOOTHED))
    return curves or curve(run, figure)


def _scores_worth_drawing(run: Record) -> list[str]:
    logged = run.metrics.logged
    keys = [key.removeprefix(VALID_PREFIX) for key in logged if key.startswith(VALID_PREFIX)]
    if any(key in _MAIN_SCORES for key in keys):
        keys = [key for key in keys if key not in _SUPPORTING_SCORES]
    return keys[:_MAX_CHARTS]


def _loss_chart(run: Record, marks: Sequence[Mark]) -> Chart | None:
    losses = curve(run, "loss", name="training")
    losses += curve(run, VALID_PREFIX + "loss", name="validation", colour=_VALIDATION_COLOUR)
    caption = ""
    if losses and len(losses[0].x) < run.metrics.step:
        caption = "The line is a mean of neighbouring steps. The shade reaches their extremes."
    return chart("Loss", losses, x_max=run.metrics.step, marks=marks, caption=caption, wide=True)


def _score_chart(
    key: str,
    curves: Sequence[Curve],
    *,
    x_max: float = 0,
    x_name: str = "step",
    marks: Sequence[Mark] = (),
) -> Chart | None:
    """Lay out a chart with the title, the unit and the axis of a validation score."""
    return chart(
        phrases.capital(phrases.score_name(key)),
        curves,
        x_max=x_max,
        x_name=x_name,
        y_axis=axes.linear if key in _LINEAR_SCORES else axes.fitting,
        unit="%" if key in _PERCENTAGES else "",
        marks=marks,
    )


def _overlaid(runs: Sequence[Record], key: str) -> list[Curve]:
    """Return each run's curve of a key. A run's colour is its place in the list."""
    curves = []
    for index, run in enumerate(runs):
        curves += curve(run, key, name=run.name, colour=index)
    return curves


def _overlaid_learning_rates(runs: Sequence[Record]) -> Chart | None:
    curves = _overlaid(runs, "lr")
    if not curves:
        return None
    peaks = [learning_rates.y.max() for learning_rates in curves]
    y_axis = axes.fitting if max(peaks) > _FAR_APART * min(peaks) else axes.linear
    return chart("Learning rate", curves, y_axis=y_axis)


def _score_chart_by_time(runs: Sequence[Record], key: str) -> Chart | None:
    """Chart a score by training time, which is fairer if the runs' steps differ in cost."""
    longest_seconds = max(run.metrics.total("step_seconds") for run in runs)
    unit, unit_seconds = _time_unit(longest_seconds)
    curves = []
    for by_step in _overlaid(runs, VALID_PREFIX + key):
        run = runs[by_step.colour]
        step_seconds = run.metrics.per_step.get("step_seconds")
        if step_seconds:
            steps = np.concatenate([[0], step_seconds.steps])
            elapsed_seconds = np.concatenate([[0], step_seconds.sums.cumsum()])
            curves.append(by_step.by_time(steps, elapsed_seconds / unit_seconds))
    return _score_chart(key, curves, x_name=unit)


def _time_unit(seconds: float) -> tuple[str, int]:
    """Return the name and the seconds of the largest unit that the time is more than two of."""
    for unit, unit_seconds in (("hour", 3600), ("minute", 60)):
        if seconds > 2 * unit_seconds:
            return unit, unit_seconds
    return "second", 1
