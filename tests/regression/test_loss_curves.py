"""Twenty steps of each recipe in fp32, with augmentation, against the stored figures."""

import pytest
from recorded import CASES, CURVE_STEPS, assert_same_curves, curves, stored


@pytest.mark.parametrize("name", CASES)
def test_a_recipe_trains_along_its_stored_curve(name, tmp_path):
    run = tmp_path / "run"
    CASES[name].start(run, "--precision=fp32", f"--steps={CURVE_STEPS}")
    assert_same_curves(curves(run), stored("curves.json")[name])
