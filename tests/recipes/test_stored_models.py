"""Never write these folders again: they stand for every model that users have stored."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "formats/1-recipes"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def test_a_format_1_conformer_mmi_scores_as_it_did_with_its_tuned_weights(cli):
    folder = FOLDER.with_name("1-mmi")
    wanted = json.loads((folder / "expected.json").read_text())
    _, out, said = cli("evaluate", folder / "model", FOLDER / "data", "--json")
    assert {name: json.loads(out)[name] for name in wanted} == pytest.approx(wanted, 1e-3)
    assert "was tuned on 4 of these" in said


@pytest.mark.parametrize("recipe", EXPECTED)
def test_a_format_1_model_scores_as_it_did(cli, recipe):
    flags = ["--recogniser=none"] * recipe.startswith("tacotron")
    scores = json.loads(cli("evaluate", FOLDER / recipe, FOLDER / "data", "--json", *flags)[1])
    # The prenet's dropout stays on, and PyTorch's versions draw other masks from one seed.
    tolerance = 5e-3 if recipe.startswith("tacotron") else 1e-3
    assert {name: scores[name] for name in EXPECTED[recipe]} == pytest.approx(
        EXPECTED[recipe], tolerance
    )
