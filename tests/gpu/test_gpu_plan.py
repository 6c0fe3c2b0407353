"""The budgets of a bf16 step at full size. ``make gpu-plan ARGS=--explain`` shows a breach."""

import json

import fake_gpu
import gpu_plan
import pytest
from workloads import RECIPE_NAMES

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(bool(fake_gpu.why_unavailable()), reason="there is no fake GPU")


def test_every_built_in_recipe_is_counted():
    assert {case.recipe for case in gpu_plan.CASES.values()} == set(RECIPE_NAMES)


def test_an_unknown_recipe_is_refused_with_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        gpu_plan.main(["tacotron3"])
    assert "tacotron, tacotron2" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPE_NAMES)
def test_a_step_keeps_to_its_budgets(recipe, capsys):
    gpu_plan.main([recipe])
    plans = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert plans[0]["recipe"] == recipe

    for plan in plans:
        assert plan["host_calls"] <= 50
        assert plan["host_waits"] == 1
        assert plan["graphs"] <= 40
        assert 0 <= plan["padding"] <= 0.12
        assert plan["host_calls"] < plan["kernels"] <= 1.1 * plan["kernels_tf32"]
    if recipe in ("conformer", "wav2vec2"):
        assert 0 < plans[0]["kernels_for_ctc"] <= 10
    if recipe == "tacotron2":
        assert 0 < plans[0]["kernels_per_frame"] <= 24
