"""The precision trial, the loss scale, fp16's headroom, and the modules that are pinned."""

from functools import partial

from halfstep.report.analysis import phrases, trouble
from halfstep.report.analysis.record import Record
from halfstep.report.analysis.thresholds import LOW_HEADROOM
from halfstep.report.analysis.trial import Trial, trial_of
from halfstep.report.html import axes
from halfstep.report.html.chart import chart
from halfstep.report.html.markup import Content, Html, card, grid, note, table, tag
from halfstep.report.html.sections.curves import curve


def section(run: Record) -> Html | None:
    draw = partial(chart, last=run.metrics.step)
    scale = draw(
        "Loss scale",
        curve(run, "loss_scale"),
        marks=trouble.marks(run, "overflow", "underflow"),
        scale=axes.powers_of_two,
        caption="It falls at an overflow, and doubles after a long stretch without one.",
    )
    underflow = run.metrics.per_step.get("underflow_share")
    small = phrases.share(underflow.highs.max()) if underflow else None
    headroom = draw(
        "Headroom in fp16",
        curve(run, "headroom"),
        marks=trouble.marks(run, "headroom", "precision"),
        caption=f"How many times the largest value could grow. Under {LOW_HEADROOM:g} is tight."
        + (f" At most {small} of the gradients were close to underflow." if small else ""),
    )
    return grid([_trial(run), scale, headroom, _pins(run)])


def _trial(run: Record) -> Html | None:
    if (trial := trial_of(run)) is None:
        precision = run.saved.get("asked_precision") or run.options.get("precision")
        if precision in (None, "auto"):
            return None
        asked = f"None was held, since {precision} was asked for."
        costs = dict.fromkeys(event.message for event in run.events.of("speed"))
        return card("The trial", tag("p", " ".join([asked, *costs])), style="wide")
    head = ("Precision", "Outcome", "A pass", "Speed", "Gradient error", "Matrix products")
    rows = [_row(trial, name) for name in trial.gigaflops | trial.milliseconds]
    return card("The trial", rows and table(head, rows), note(trial.message), style="wide")


def _row(trial: Trial, name: str) -> list[Content]:
    took, error = trial.milliseconds.get(name), trial.error_percent.get(name)
    speedup, rate = trial.speedup(name), trial.gigaflops.get(name)
    if name == trial.chosen:
        outcome: Content = tag("span.badge.good", "chosen")
    elif name in trial.failures:
        outcome = tag("span.badge.warn", trial.failures[name])
    elif took is None:
        outcome = "not tried"
    else:
        outcome = "slower" if took > trial.milliseconds.get(trial.chosen, 0) else "too close"
    allowed = f" of {trial.tolerance_percent:g}% allowed" if trial.tolerance_percent else ""
    return [
        tag("b", name),
        outcome,
        "" if took is None else f"{took:,.0f} ms",
        "" if speedup is None else phrases.factor(f"{speedup:.2f}"),
        "" if error is None else [f"{error:.2f}%", tag("small", allowed)],
        "" if rate is None else f"{rate:,.0f} GFLOP/s",
    ]


def _pins(run: Record) -> Html | None:
    rows = [
        (tag("code", phrases.module(name)), f"step {event.step:,}", event.message)
        for name, event in run.events.pins.items()
    ]
    if not rows and run.precision != "fp16":
        return None
    found = table(("Module", "Since", "Why"), rows, "prose") if rows else None
    none = tag("p", "No module has had to leave fp16.")
    return card("Pinned to fp32", found or none, style="wide")
