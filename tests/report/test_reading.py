"""Logs of any length and in any state, read a piece at a time."""

import json

import numpy as np
import pytest
from pages import append, make_run, step

from halfstep.logs import following
from halfstep.report.analysis.record import Reader
from halfstep.report.analysis.series import MOST_BUCKETS, Series
from halfstep.report.html import axes


def test_a_long_curve_keeps_its_spike_and_its_sum_however_it_arrives():
    steps = np.arange(1.0, 100_001)
    values = np.random.default_rng(0).uniform(1, 2, len(steps))
    values[[777, 54_321, 99_000]] = 500, -3, np.nan
    whole, pieces = Series(), Series()
    whole.add(steps, values)
    for part in np.array_split(np.arange(len(steps)), 37):
        pieces.add(steps[part], values[part])
    assert MOST_BUCKETS / 2 < len(pieces) <= MOST_BUCKETS and pieces.missing == 1
    assert (pieces.highs.max(), pieces.lows.min()) == (500, -3)
    assert abs(pieces.steps[pieces.highs.argmax()] - 778) < 256
    assert pieces.total == pytest.approx(np.nansum(values))
    np.testing.assert_allclose(pieces.means, whole.means)
    assert pieces.coarser(10).highs.max() == 500


def test_only_new_lines_are_parsed(tmp_path, monkeypatch):
    reader, parsed, parse = Reader(make_run(tmp_path)), [], following._parse
    assert reader.read().metrics.step == 100
    monkeypatch.setattr(following, "_parse", lambda lines: parsed.extend(lines) or parse(lines))
    append(tmp_path / "metrics.jsonl", step(101))
    assert reader.read().metrics.per_step["loss"].count == 101 and len(parsed) == 1


def test_a_torn_line_counts_once_it_is_whole(tmp_path):
    reader, line = Reader(make_run(tmp_path)), json.dumps(step(101)) + "\n"
    for part, count in ((line[:20], 100), (line[20:], 101)):
        with (tmp_path / "metrics.jsonl").open("a") as file:
            file.write(part)
        assert reader.read().metrics.per_step["loss"].count == count


@pytest.mark.parametrize("steps", [40, 100, 300])
def test_a_log_that_was_cut_back_is_read_anew_even_if_it_has_grown_again(tmp_path, steps):
    reader = Reader(make_run(tmp_path, loss=9.0))
    reader.read()
    (tmp_path / "metrics.jsonl").unlink()
    make_run(tmp_path, steps=steps, loss=1.0)
    assert reader.read().metrics.total("loss") == steps


def test_lines_that_make_no_sense_are_passed_over(tmp_path):
    log = make_run(tmp_path, steps=2, loss=1.0) / "metrics.jsonl"
    with log.open("ab") as file:
        file.write(b'\n\0\0\xff\n[1]\n{"step": "x"}\n{"step": -1}\n{"step": 3, "los\n')
    odd = (None, "text", float("nan"), float("inf"), 10**400, [1])
    append(log, *(step(n, loss=loss) for n, loss in enumerate(odd, 3)), step(9, loss=2))
    loss = Reader(tmp_path).read().metrics.per_step["loss"]
    assert (loss.total, loss.missing) == (4, len(odd))


@pytest.mark.parametrize(
    ("low", "high"),
    [(0, 0), (3, 3), (-2, -2), (-5, 7), (1, 1 + 1e-12), (0.3, 4), (1e-90, 1e100), (0, 1e-320)],
)
def test_an_axis_holds_its_values_and_has_a_few_distinct_ticks(low, high):
    axis = axes.fitting(low, high)
    assert -1e-9 <= axis.place(low) <= axis.place(high) <= 1 + 1e-9
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 8
