"""Loss, validation scores, the learning rate, the gradient's norm, and what the user logged."""

from collections.abc import Callable
from functools import partial

from halfstep.report.analysis import phrases, trouble
from halfstep.report.analysis.digests import VALID
from halfstep.report.analysis.record import Record
from halfstep.report.html import axes
from halfstep.report.html.chart import Curve, chart
from halfstep.report.html.markup import Html, grid

_COUNTS = ("utterances", "words", "insertions", "deletions", "substitutions", "trials", "r")
_RISING = ("alignment", "separation")
_MOST_CHARTS = 24

linear = partial(axes.fitting, may_warp=False)


def scores_worth_drawing(run: Record) -> list[str]:
    """Not the counts behind an error rate, nor the blend of it that picks the best model."""
    keys = [name.removeprefix(VALID) for name in run.metrics.logged if name.startswith(VALID)]
    is_built_in = {"wer", "eer", "alignment"} & set(keys)
    return [key for key in keys if not (is_built_in and key in (*_COUNTS, "score"))][:_MOST_CHARTS]


def curve(run: Record, name: str, label: str = "", colour: int = 0) -> list[Curve]:
    """The one of that name in ``metrics.jsonl``, if there is one."""
    series = run.metrics.per_step.get(name) or run.metrics.logged.get(name)
    smooth = not name.startswith(VALID) and name not in ("lr", "loss_scale", "headroom")
    return [Curve.of(series, label, colour, smooth)] if series else []


def score_chart(key: str) -> Callable[..., Html | None]:
    """``chart``, with the title, the unit and the scale of a validation score."""
    title, unit = phrases.capital(phrases.score_name(key)), "%" * (key in phrases.RATES)
    return partial(chart, title, unit=unit, scale=linear if key in _RISING else axes.fitting)


def section(run: Record) -> Html | None:
    draw, marks = partial(chart, last=run.metrics.step), trouble.marks(run)
    losses = curve(run, "loss", "training") + curve(run, "valid_loss", "validation", 1)
    about = "The line is a mean of neighbouring steps. The shade reaches their extremes."
    is_smoothed = losses and len(losses[0].x) < run.metrics.step
    charts = [draw("Loss", losses, marks=marks, wide=True, caption=about if is_smoothed else "")]
    weighty = [mark for mark in marks if mark.tone != "calm"]
    for key in (key for key in scores_worth_drawing(run) if key != "loss"):
        found = curve(run, VALID + key, colour=1)
        charts.append(score_chart(key)(found, last=run.metrics.step, marks=weighty))
    charts.append(draw("Learning rate", curve(run, "lr"), scale=linear))
    charts.append(draw("Gradient norm before clipping", curve(run, "grad_norm")))
    own = [name for name in run.metrics.logged if not name.startswith(VALID)][:_MOST_CHARTS]
    charts += [draw(name, [Curve.of(run.metrics.logged[name], "", 2)]) for name in own]
    return grid(charts)
