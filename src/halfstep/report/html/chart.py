"""A line chart in SVG.

Labels and dots are placed in percent, and only the paths are stretched, so one drawing fits any
width and its text keeps its size.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from halfstep.report.analysis.series import Floats, Series
from halfstep.report.html import axes
from halfstep.report.html.axes import Axis
from halfstep.report.html.markup import Html, tag

COLOURS = 8
_SMOOTH_POINTS = 160
_DOTS_UP_TO = 40
_RULES_UP_TO = 12


@dataclass(frozen=True)
class Curve:
    name: str
    colour: int
    x: Floats
    y: Floats
    spread: tuple[Floats, Floats, Floats]
    """Places, lows and highs: all that the line is the mean of."""

    @classmethod
    def of(cls, series: Series, name: str, colour: int = 0, smooth: bool = True) -> "Curve":
        line = series.coarser(_SMOOTH_POINTS) if smooth else series
        return cls(name, colour, line.steps, line.means, (series.steps, series.lows, series.highs))

    def over(self, steps: Floats, spent: Floats) -> "Curve":
        """Along what had been ``spent`` by each of the ``steps``, instead of along those."""
        x, places = (np.interp(at, steps, spent) for at in (self.x, self.spread[0]))
        return replace(self, x=x, spread=(places, *self.spread[1:]))


@dataclass(frozen=True)
class Mark:
    """Something that happened at a step."""

    step: int
    symbol: str
    tone: str
    label: str
    text: str


def swatch(colour: int) -> Html:
    return tag(f"i.swatch.{_classes(colour)}")


def chart(
    title: str,
    curves: Sequence[Curve],
    *,
    last: float = 0,
    marks: Sequence[Mark] = (),
    scale: Callable[[float, float], Axis] = axes.fitting,
    along: str = "step",
    unit: str = "",
    caption: str = "",
    wide: bool = False,
) -> Html | None:
    """A card with the chart, if there is anything to draw. It reaches at least to ``last``."""
    if not (curves := [curve for curve in curves if len(curve.x)]):
        return None
    ends = [last, *(curve.spread[0][-1] for curve in curves), *(mark.step for mark in marks)]
    x = axes.from_zero(max(ends), whole=along == "step")
    y = scale(min(c.spread[1].min() for c in curves), max(c.spread[2].max() for c in curves))
    stretched = tag(
        "svg",
        [_band(curve, x, y) for curve in curves],
        [tag(f"path.line.{_classes(c.colour)}", d=_path(c.x, c.y, x, y)) for c in curves],
        viewBox="0 0 1000 1000",
        preserveAspectRatio="none",
    )
    dots = [_dots(curve, x, y) for curve in curves if len(curve.x) <= _DOTS_UP_TO]
    drawing = _ticks(x, y, unit), _marks(marks, x), stretched, dots
    values = [(c.name, _classes(c.colour), _rounded(c.x, 9), _rounded(c.y, 4)) for c in curves]
    readout = {"along": along, "last": float(x.high), "unit": unit, "curves": values}
    plot = tag(
        "div.plot",
        tag("svg", drawing, role="img", aria_label=f"{title}, by {along}"),
        data_readout=json.dumps(readout, separators=(",", ":")),
    )
    keys = [tag("span", swatch(c.colour), c.name) for c in curves if c.name]
    symbols = {mark.label: tag(f"b.{mark.tone}", mark.symbol) for mark in marks}
    keys += [tag("span", symbol, label) for label, symbol in symbols.items()]
    how = f"by {along}" + ", log scale" * y.is_logarithmic
    return tag(
        "figure.card" + ".wide" * wide,
        tag("h3", title, " ", tag("small", how)),
        plot,
        tag("figcaption", keys and tag("div.legend", keys), caption and tag("p.note", caption)),
    )


def _classes(colour: int) -> str:
    return f"c{colour % COLOURS}" + " dashed" * (colour // COLOURS % 2)


def _rounded(values: Floats, digits: int) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values.tolist()]


def _percent(fraction: Floats) -> str:
    return f"{float(fraction):.2%}"


def _path(xs: Floats, ys: Floats, x: Axis, y: Axis) -> str:
    points = zip((1000 * x.place(xs)).tolist(), (1000 - 1000 * y.place(ys)).tolist(), strict=True)
    return "M" + " ".join(f"{across:.1f},{down:.0f}" for across, down in points)


def _band(curve: Curve, x: Axis, y: Axis) -> Html | None:
    places, lows, highs = curve.spread
    if len(places) == len(curve.x) and np.array_equal(lows, highs):
        return None
    outline = _path(np.r_[places, places[::-1]], np.r_[highs, lows[::-1]], x, y)
    return tag(f"path.band.{_classes(curve.colour)}", d=outline + "Z")


def _dots(curve: Curve, x: Axis, y: Axis) -> Iterator[Html]:
    for across, up in zip(x.place(curve.x), y.place(curve.y), strict=True):
        yield tag(f"circle.{_classes(curve.colour)}", cx=_percent(across), cy=_percent(1 - up), r=3)


def _ticks(x: Axis, y: Axis, unit: str) -> Iterator[Html]:
    for value, label in y.ticks.items():
        at = _percent(1 - y.place(value))
        yield tag("line.rule", x1=0, x2="100%", y1=at, y2=at)
        yield tag("text", label + unit, x=-8, y=at, dy="0.32em", text_anchor="end")
    yield tag("line.base", x1=0, x2="100%", y1="100%", y2="100%")
    for value, label in x.ticks.items():
        yield tag("text", label, x=_percent(x.place(value)), y="100%", dy=18, text_anchor="middle")


def _marks(marks: Sequence[Mark], x: Axis) -> Iterator[Html]:
    for mark in marks:
        at = _percent(x.place(mark.step))
        alike = sum(other.label == mark.label for other in marks)
        rule = tag("line", x1=at, x2=at, y1=0, y2="100%") if alike <= _RULES_UP_TO else None
        symbol = tag("text", mark.symbol, x=at, y=-5, text_anchor="middle")
        yield tag(f"g.mark.{mark.tone}", tag("title", mark.text), rule, symbol)
