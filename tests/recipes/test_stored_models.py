"""Models that an earlier release stored still score as they did.

Never write these folders again: they represent every model that users have stored.
"""

import json
from pathlib import Path

import pytest

FORMATS = Path(__file__).parents[1] / "formats"
MODELS = FORMATS / "1-recipes"
DATA = MODELS / "data"
EXPECTED = json.loads((MODELS / "expected.json").read_text())


def assert_scores(printed, expected, tolerance):
    scores = json.loads(printed)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=tolerance)


def test_a_format_1_conformer_mmi_scores_as_it_did_with_its_tuned_weights(cli):
    expected = json.loads((FORMATS / "1-mmi/expected.json").read_text())

    _, out, messages = cli("evaluate", FORMATS / "1-mmi/model", DATA, "--json")

    assert_scores(out, expected, tolerance=1e-3)
    assert "was tuned on 4 of these" in messages


@pytest.mark.parametrize("recipe", EXPECTED)
def test_a_format_1_model_scores_as_it_did(cli, recipe):
    flags = ["--json"]
    tolerance = 1e-3
    if recipe.startswith("tacotron"):
        flags.append("--recogniser=none")
        # The prenet's dropout stays on, and PyTorch's versions draw other masks from one seed.
        tolerance = 5e-3

    _, out, _ = cli("evaluate", MODELS / recipe, DATA, *flags)

    assert_scores(out, EXPECTED[recipe], tolerance)


def test_a_stored_vits_scores_as_it_did_and_can_be_fine_tuned(cli, tmp_path):
    model = FORMATS / "2-vits/model"
    _, out, _ = cli("evaluate", model, DATA, "--json", "--recogniser=none")
    assert_scores(out, json.loads((FORMATS / "2-vits/expected.json").read_text()), tolerance=0.02)

    flags = ["--steps=1", "--workers=0", "--precision=fp32", "--out", tmp_path / "run"]
    status, _, messages = cli("train", "vits", DATA, "--from", model, *flags)
    assert status == 0, messages
    assert "The voice has no" not in messages
