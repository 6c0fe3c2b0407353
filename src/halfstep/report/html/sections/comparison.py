"""Several runs side by side."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from halfstep.report.analysis import phrases, quality, speed, trouble
from halfstep.report.analysis.digests import VALID
from halfstep.report.analysis.record import Record
from halfstep.report.html import axes
from halfstep.report.html.chart import Curve, chart, swatch
from halfstep.report.html.markup import Content, Html, card, grid, table, tag
from halfstep.report.html.sections import curves, setup, timing, verdict

Runs = Sequence[Record]

_UNITS = {"hour": 3600, "minute": 60, "second": 1}


def _ranked(runs: Runs) -> list[tuple[Record, quality.Result]]:
    """Those that have the commonest score of which less is better, the best first."""
    scored = [
        (run, result)
        for run in runs
        if (result := quality.result_of(run))
        and math.isfinite(result.value)
        and result.key in (*phrases.RATES, "loss", run.summary.objective)
    ]

    def measure(run: Record, result: quality.Result) -> tuple[str, str]:
        """An error rate means the same for every recipe. A loss does not."""
        return result.key, "" if result.key in phrases.RATES else run.recipe

    commonest = [one for one, _ in Counter(measure(*pair) for pair in scored).most_common(1)]
    alike = sorted((p for p in scored if measure(*p) in commonest), key=lambda p: p[1].value)
    return alike if len(alike) > 1 else []


def headline(runs: Runs) -> str:
    if not (ranked := _ranked(runs)):
        return "These runs have no validation score in common to rank them by."
    (first, best), (second, next_best) = ranked[:2]
    name = phrases.score_name(best.key)
    if tied := [run.name for run, result in ranked[1:] if str(result) == str(best)]:
        return f"{phrases.listed([first.name, *tied])} share the lowest {name}, {best}."
    return f"{first.name} has the lowest {name}: {best}, against {next_best} for {second.name}."


def standing(runs: Runs) -> str:
    ranked, found = _ranked(runs), []
    sets = {repr(r.options.get("valid") or r.options.get("data")) for r, _ in ranked}
    if len(sets) > 1:
        found.append("They were not given the same data, so the scores may not be comparable.")
    if ranked and (apart := [r.name for r in runs if r.name not in {r.name for r, _ in ranked}]):
        found.append(f"Not ranked, for want of a comparable score: {phrases.listed(apart)}.")
    timed = sorted(filter(speed.audio_rate, runs), key=speed.audio_rate)
    if len(timed) > 1:
        ratio = speed.audio_rate(timed[-1]) / speed.audio_rate(timed[0])
        how = f"{phrases.number(ratio)} times as fast as {timed[0].name}"
        fastest = f"{timed[-1].name} trained fastest, {how}."
        found.append(fastest if ratio > 1.03 else "They trained at about the same speed.")
    if failed := [run.name for run in runs if run.state == "failed"]:
        found.append(f"{phrases.listed(failed)} failed.")
    return " ".join(found)


def _name(runs: Runs, index: int) -> Html:
    return tag("span.run", swatch(index), runs[index].name)


def _score(result: quality.Result) -> Content:
    return tag("b", str(result)), " ", tag("small", phrases.score_name(result.key))


def overview(runs: Runs) -> Html:
    def row(index: int, run: Record) -> list[Content]:
        result, rate = quality.result_of(run), speed.audio_rate(run)
        return [
            _name(runs, index),
            _score(result) if result else None,
            verdict.badge(run),
            run.recipe,
            run.precision,
            f"{run.metrics.step:,}",
            phrases.duration(run.metrics.total("step_seconds")),
            phrases.real_time(rate) if rate else "",
            str(len(trouble.findings(run)) or "none"),
        ]

    head = ("Run", "Score", "State", "Recipe", "Precision", "Steps", "Time", "Speed", "Troubles")
    return card(None, table(head, (row(*pair) for pair in enumerate(runs))))


def _overlaid(runs: Runs, name: str) -> list[Curve]:
    return [c for i, run in enumerate(runs) for c in curves.curve(run, name, run.name, i)]


def _by_time(runs: Runs, key: str) -> Html | None:
    """Steps of different runs need not cost the same, so this is the fairer race."""
    longest = max(run.metrics.total("step_seconds") for run in runs)
    unit, size = next((u, s) for u, s in _UNITS.items() if longest > 2 * s or s == 1)
    found = []
    for curve in _overlaid(runs, VALID + key):
        if seconds := runs[curve.colour].metrics.per_step.get("step_seconds"):
            steps, spent = np.r_[0, seconds.steps], np.r_[0, seconds.sums.cumsum()] / size
            found.append(curve.over(steps, spent))
    return curves.score_chart(key)(found, along=unit)


def all_curves(runs: Runs) -> Html | None:
    marks = [
        replace(mark, text=f"{run.name}. {mark.text}")
        for run in runs
        for mark in trouble.marks(run)
    ]
    charts = [chart("Training loss", _overlaid(runs, "loss"), marks=marks, wide=True)]
    ranked_by = [result.key for _, result in _ranked(runs)[:1]]
    for key in dict.fromkeys(key for run in runs for key in curves.scores_worth_drawing(run)):
        charts.append(curves.score_chart(key)(_overlaid(runs, VALID + key)))
        charts.append(_by_time(runs, key) if key in ranked_by else None)
    peaks = [rate.y.max() for rate in _overlaid(runs, "lr")] or [0]
    scale = axes.fitting if max(peaks) > 10 * min(peaks) else curves.linear
    charts.append(chart("Learning rate", _overlaid(runs, "lr"), scale=scale))
    charts.append(chart("Gradient norm before clipping", _overlaid(runs, "grad_norm")))
    charts.append(chart("Loss scale", _overlaid(runs, "loss_scale"), scale=axes.powers_of_two))
    return grid(charts)


def times(runs: Runs) -> Html | None:
    rows = [
        (
            _name(runs, index),
            phrases.duration(speed.step_seconds(run)),
            phrases.share(run.summary.padding_share) if run.summary.padding_steps else "unknown",
            timing.phase_bar(run),
        )
        for index, run in enumerate(runs)
        if speed.step_seconds(run)
    ]
    legend = tag("div.legend", map(timing.phase_key, speed.PHASE_LABELS))
    head = ("Run", "A step", "Padding", "By phase")
    return card(None, table(head, rows, "bars"), legend) if rows else None


def differences(runs: Runs) -> Html:
    described = [setup.settings(run) | setup.machine(run) for run in runs]
    names = dict.fromkeys(name for one in described for name in one)
    rows = [[name, *(one.get(name, "") for one in described)] for name in names]
    if not (rows := [row for row in rows if len(set(row[1:])) > 1]):
        return card(None, tag("p", "Their settings, versions and hardware are the same."))
    return card(None, table(["", *(_name(runs, i) for i in range(len(runs)))], rows, "prose even"))


def verdicts(runs: Runs) -> list[Html]:
    return [
        tag(
            "div.one",
            tag("h3", _name(runs, index), verdict.badge(run)),
            tag("p", verdict.headline(run), " ", verdict.standing(run)),
            verdict.answers(run),
        )
        for index, run in enumerate(runs)
    ]
