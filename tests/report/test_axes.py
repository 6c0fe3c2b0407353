"""The axes of a report's charts."""

import pytest

from halfstep.report.html import axes


@pytest.mark.parametrize(
    ("low", "high"),
    [(0, 0), (3, 3), (-2, -2), (-5, 7), (1, 1 + 1e-12), (0.3, 4), (1e-90, 1e100), (0, 1e-320)],
)
def test_an_axis_holds_its_values_and_has_a_few_distinct_ticks(low, high):
    axis = axes.fitting(low, high)
    assert -1e-9 <= axis.place(low) <= axis.place(high) <= 1 + 1e-9
    labels = list(axis.ticks.values())
    assert 2 <= len(labels) <= 8
    assert len(set(labels)) == len(labels)
