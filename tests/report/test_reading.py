"""Reading logs of any length and in any state, a few lines at a time."""

import json

import numpy as np
import pytest
from pages import append, make_run, step

from halfstep.logs import following
from halfstep.report.analysis.record import Reader
from halfstep.report.analysis.series import MAX_BUCKETS, Series


def losses_read(reader):
    return reader.read().metrics.per_step["loss"]


def test_a_long_curve_keeps_its_spike_and_its_sum_however_it_arrives():
    steps = np.arange(1.0, 100_001)
    values = np.random.default_rng(0).uniform(1, 2, len(steps))
    values[777] = 500
    values[54_321] = -3
    values[99_000] = np.nan
    at_once = Series()
    at_once.add(steps, values)
    gradual = Series()
    for chunk in np.array_split(np.arange(len(steps)), 37):
        gradual.add(steps[chunk], values[chunk])

    assert MAX_BUCKETS / 2 < len(gradual) <= MAX_BUCKETS
    assert gradual.not_finite == 1
    assert gradual.highs.max() == 500
    assert gradual.lows.min() == -3
    assert abs(gradual.steps[gradual.highs.argmax()] - steps[777]) < 256
    assert gradual.total == pytest.approx(np.nansum(values))
    np.testing.assert_allclose(gradual.means, at_once.means)
    assert gradual.coarser(10).highs.max() == 500


def test_only_new_lines_are_parsed(tmp_path, monkeypatch):
    reader = Reader(make_run(tmp_path))
    assert reader.read().metrics.step == 100
    parsed_lines = []
    parse = following._parse

    def counting_parse(lines):
        parsed_lines.extend(lines)
        return parse(lines)

    monkeypatch.setattr(following, "_parse", counting_parse)
    append(tmp_path / "metrics.jsonl", step(101))
    assert losses_read(reader).count == 101
    assert len(parsed_lines) == 1


def test_a_half_written_line_counts_once_it_is_whole(tmp_path):
    reader = Reader(make_run(tmp_path))
    line = json.dumps(step(101)) + "\n"
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write(line[:20])
        file.flush()
        assert losses_read(reader).count == 100
        file.write(line[20:])
    assert losses_read(reader).count == 101


@pytest.mark.parametrize("steps", [40, 100, 300])
def test_a_truncated_log_is_read_anew_even_if_it_has_grown_again(tmp_path, steps):
    reader = Reader(make_run(tmp_path, loss=9.0))
    reader.read()
    (tmp_path / "metrics.jsonl").unlink()
    make_run(tmp_path, steps=steps, loss=1.0)
    assert losses_read(reader).total == steps


def test_lines_that_make_no_sense_are_skipped(tmp_path):
    log = make_run(tmp_path, steps=2, loss=1.0) / "metrics.jsonl"
    with log.open("ab") as file:
        file.write(b'\n\0\0\xff\n[1]\n{"step": "x"}\n{"step": -1}\n{"step": 3, "los\n')
    bad_losses = [None, "text", float("nan"), float("inf"), 10**400, [1]]
    append(log, *(step(number, loss=loss) for number, loss in enumerate(bad_losses, 3)))
    append(log, step(9, loss=2))
    losses = losses_read(Reader(tmp_path))
    assert losses.total == 4
    assert losses.not_finite == len(bad_losses)
