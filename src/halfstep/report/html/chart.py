"""The geometry of a line chart, which ``templates/chart.html`` draws in SVG.

Labels and dots are placed in percent, and only the paths are stretched, so one drawing fits any
width and its text keeps its size.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypedDict

import numpy as np

from halfstep.report.analysis.event_kinds import EventStyle
from halfstep.report.analysis.series import Floats, Series
from halfstep.report.html import axes
from halfstep.report.html.axes import Axis
from halfstep.report.html.marks import Mark

_COLOURS = 8
"""The style sheet has the classes c0 to c7."""
_VIEW_BOX = 1000
"""The width and the height of the square in which paths are drawn before they are stretched."""
_SMOOTH_POINTS = 160
_MAX_DOTS = 40
_MAX_MARKS_WITH_LINES = 12


class Spread(NamedTuple):
    """The extremes of all the values that a line is the mean of."""

    x: Floats
    lows: Floats
    highs: Floats


@dataclass(frozen=True)
class Curve:
    """A line to draw, in the data's own units."""

    name: str
    """For the legend. A curve without a name is not in it."""
    colour: int
    x: Floats
    y: Floats
    spread: Spread

    @classmethod
    def of(cls, series: Series, name: str = "", colour: int = 0, smooth: bool = True) -> "Curve":
        """Make a curve by step. If ``smooth``, its line averages over more steps."""
        line = series.coarser(_SMOOTH_POINTS) if smooth else series
        spread = Spread(x=series.steps, lows=series.lows, highs=series.highs)
        return cls(name=name, colour=colour, x=line.steps, y=line.means, spread=spread)

    def by_time(self, steps: Floats, times: Floats) -> "Curve":
        """Return this curve by time, given the time that had passed at each of some steps."""
        spread = self.spread._replace(x=np.interp(self.spread.x, steps, times))
        return replace(self, x=np.interp(self.x, steps, times), spread=spread)


class Tick(NamedTuple):
    """A label on an axis, in percent from the left or from the top."""

    position: str
    label: str


class Shape(NamedTuple):
    """A line or a band, as the data of an SVG path."""

    colour: str
    path: str


class Dot(NamedTuple):
    """A point of a short curve, in percent from the left and from the top."""

    colour: str
    x: str
    y: str


class PlacedMark(NamedTuple):
    """An event's mark, in percent from the left."""

    mark: Mark
    position: str
    has_line: bool
    """Whether a line runs down from it. Many such lines would hide the curves."""


class LegendEntry(NamedTuple):
    """A name beside a patch of its colour."""

    colour: str
    name: str


class ReadoutCurve(TypedDict):
    """A curve's points, for ``Readout``."""

    name: str
    colour: str
    x: list[float]
    y: list[float]


class Readout(TypedDict):
    """What ``static/report.js`` needs to show the values under the pointer."""

    x_name: str
    x_max: float
    unit: str
    curves: list[ReadoutCurve]


@dataclass(frozen=True, kw_only=True)
class Chart:
    """All that the template needs to draw a chart."""

    title: str
    caption: str
    x_name: str
    is_wide: bool
    is_logarithmic: bool
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    bands: list[Shape]
    lines: list[Shape]
    dots: list[Dot]
    marks: list[PlacedMark]
    curve_legend: list[LegendEntry]
    mark_legend: list[EventStyle]
    readout: Readout
    view_box: int = _VIEW_BOX


def colour_class(number: int) -> str:
    """Return the CSS classes of a colour. When the colours have run out, they return dashed."""
    cycle, colour = divmod(number, _COLOURS)
    return f"c{colour} dashed" if cycle % 2 else f"c{colour}"


def chart(
    title: str,
    curves: Sequence[Curve],
    *,
    x_max: float = 0,
    x_name: str = "step",
    y_axis: Callable[[float, float], Axis] = axes.fitting,
    unit: str = "",
    marks: Sequence[Mark] = (),
    caption: str = "",
    wide: bool = False,
) -> Chart | None:
    """Lay out a chart that reaches at least to ``x_max``, if there is anything to draw.

    ``y_axis`` makes the vertical axis from the lowest and the highest value.
    """
    curves = [curve for curve in curves if len(curve.x)]
    if not curves:
        return None
    ends = [x_max, *(curve.spread.x[-1] for curve in curves), *(mark.step for mark in marks)]
    lowest = min(curve.spread.lows.min() for curve in curves)
    highest = max(curve.spread.highs.max() for curve in curves)
    plot = _Plot(
        x=axes.from_zero(max(ends), whole_ticks=x_name == "step"), y=y_axis(lowest, highest)
    )
    named_curves = [curve for curve in curves if curve.name]
    styles_by_label = {mark.style.label: mark.style for mark in marks}
    return Chart(
        title=title,
        caption=caption,
        x_name=x_name,
        is_wide=wide,
        is_logarithmic=plot.y.is_logarithmic,
        x_ticks=[Tick(plot.from_left(x), label) for x, label in plot.x.ticks.items()],
        y_ticks=[Tick(plot.from_top(y), label + unit) for y, label in plot.y.ticks.items()],
        bands=[plot.band(curve) for curve in curves if _has_spread(curve)],
        lines=[plot.line(curve) for curve in curves],
        dots=[dot for curve in curves for dot in plot.dots(curve)],
        marks=plot.placed(marks),
        curve_legend=[LegendEntry(colour_class(one.colour), one.name) for one in named_curves],
        mark_legend=list(styles_by_label.values()),
        readout=Readout(
            x_name=x_name,
            x_max=float(plot.x.high),
            unit=unit,
            curves=[_readout_curve(curve) for curve in curves],
        ),
    )


@dataclass(frozen=True)
class _Plot:
    """Turns values into places in the drawing, whose origin is at the top left."""

    x: Axis
    y: Axis

    def from_left(self, x: float) -> str:
        """Return the horizontal place of a value, in percent."""
        return f"{float(self.x.place(x)):.2%}"

    def from_top(self, y: float) -> str:
        """Return the vertical place of a value, in percent."""
        return f"{float(1 - self.y.place(y)):.2%}"

    def line(self, curve: Curve) -> Shape:
        """Return the line through the curve's points."""
        return Shape(colour_class(curve.colour), self._path(curve.x, curve.y))

    def band(self, curve: Curve) -> Shape:
        """Return the outline of the spread: along the highs, and back along the lows."""
        spread = curve.spread
        xs = np.concatenate([spread.x, spread.x[::-1]])
        ys = np.concatenate([spread.highs, spread.lows[::-1]])
        return Shape(colour_class(curve.colour), self._path(xs, ys) + "Z")

    def dots(self, curve: Curve) -> list[Dot]:
        """Return a dot for each point, unless there are too many to tell apart."""
        if len(curve.x) > _MAX_DOTS:
            return []
        colour = colour_class(curve.colour)
        points = zip(curve.x, curve.y, strict=True)
        return [Dot(colour, x=self.from_left(x), y=self.from_top(y)) for x, y in points]

    def placed(self, marks: Sequence[Mark]) -> list[PlacedMark]:
        """Return the marks with their places."""
        counts = Counter(mark.style.label for mark in marks)
        placed_marks = []
        for mark in marks:
            has_line = counts[mark.style.label] <= _MAX_MARKS_WITH_LINES
            placed_marks.append(PlacedMark(mark, self.from_left(mark.step), has_line))
        return placed_marks

    def _path(self, xs: Floats, ys: Floats) -> str:
        lefts = _VIEW_BOX * self.x.place(xs)
        tops = _VIEW_BOX - _VIEW_BOX * self.y.place(ys)
        points = zip(lefts.tolist(), tops.tolist(), strict=True)
        return "M" + " ".join(f"{left:.1f},{top:.0f}" for left, top in points)


def _has_spread(curve: Curve) -> bool:
    """Whether any point of the line is the mean of different values."""
    spread = curve.spread
    return len(spread.x) != len(curve.x) or not np.array_equal(spread.lows, spread.highs)


def _readout_curve(curve: Curve) -> ReadoutCurve:
    return ReadoutCurve(
        name=curve.name,
        colour=colour_class(curve.colour),
        x=_rounded(curve.x, significant_digits=9),
        y=_rounded(curve.y, significant_digits=4),
    )


def _rounded(values: Floats, significant_digits: int) -> list[float]:
    return [float(f"{value:.{significant_digits}g}") for value in values.tolist()]
