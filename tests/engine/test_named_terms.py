"""A loss's named terms, from the loss function to the logs and the report."""

import math

import pytest
import torch
from gans import LOSSES, adamw, clips, gan
from support import flat_parameters, mean_loss, mlp, poisoned, read_jsonl, regression, sgd, sum_loss
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from halfstep import Examples, Loss, Options, Recipe, UsageError
from halfstep.engine.fit import fit
from halfstep.logs.progress import Progress


def with_terms(model, batch):
    first_feature = batch["x"][:, 0]
    positive = first_feature[first_feature > 0]
    terms = {"mean": first_feature.mean(), "positive": Loss(positive.sum(), len(positive))}
    if len(first_feature) < 4:
        terms["small"] = 7
    return sum_loss(model, batch), terms


def rows_of(batch, rows):
    return {"x": batch["x"][rows], "y": batch["y"][rows]}


def test_terms_are_weighted_by_their_counts_and_do_not_change_training(tmp_path):
    batch = regression()
    micro_batches = (rows_of(batch, slice(3)), rows_of(batch, slice(3, None)))
    plain = mlp()
    model = mlp()
    model.load_state_dict(plain.state_dict())
    assert sgd(plain, sum_loss).step(*micro_batches).parts == {}
    with sgd(model, with_terms, run_dir=tmp_path) as stepper:
        parts = stepper.step(*micro_batches).parts

    feature = batch["x"][:, 0]
    expected = {"mean": feature.mean().item(), "positive": feature[feature > 0].mean().item()}
    assert parts == pytest.approx(expected | {"small": 7}, abs=1e-6)
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["parts"] == parts
    assert torch.equal(flat_parameters(model), flat_parameters(plain))


def test_terms_cover_only_the_examples_that_were_trained_on():
    batch = poisoned(regression(), 2)
    report = sgd(mlp(), with_terms).step(batch)
    assert report.applied
    is_good = batch["x"].isfinite().all(1)
    assert report.parts["mean"] == pytest.approx(batch["x"][is_good, 0].mean().item(), abs=1e-6)


def test_a_term_that_is_not_finite_fails_no_step(tmp_path):
    def loss_fn(model, batch):
        return mean_loss(model, batch), {"accuracy": torch.tensor(math.nan)}

    with sgd(mlp(), loss_fn, run_dir=tmp_path) as stepper:
        report = stepper.step(regression())
    assert report.applied
    assert not report.events
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["parts"] == {"accuracy": None}


@pytest.mark.parametrize(
    ("terms", "message"),
    [({"ctc": torch.ones(3)}, r"'ctc' must be a scalar.*shape \(3,\)"), ({1: 0.5}, "strings")],
)
def test_a_malformed_term_is_refused_by_name(terms, message):
    stepper = sgd(mlp(), lambda model, batch: (mean_loss(model, batch), terms))
    with pytest.raises(UsageError, match=message):
        stepper.step(regression())


def test_the_progress_line_shows_the_parts_that_fit(capsys):
    parts = {f"term{number}": 0.25 for number in range(40)}
    Progress(0, 10).update(1, 1.0, 1.0, 1.0, {}, None, parts)
    line = capsys.readouterr().err.strip()
    assert "(term0 0.25, term1 0.25" in line
    assert line.endswith("left")
    assert len(line) <= 220


def test_a_recipe_with_two_optimizers_reports_its_parts_everywhere(tmp_path):
    def collate(rows):
        return clips(rows[0], len(rows))

    def d_loss(model, batch):
        return LOSSES["d"](model, batch), {"l1": 3.0, "<b>": 1.0}

    model = gan()
    recipe = Recipe(
        model=model,
        optimizer=adamw(model),
        loss=LOSSES | {"d": d_loss},
        data=Examples(list(range(8)), [1.0] * 8, collate),
        schedule={"d": lambda step, total: 0.5, "g": lambda step, total: step / total},
        batch_seconds=4,
    )
    fit(recipe, Options(out=tmp_path, steps=3, workers=0, precision="fp32"), lambda: None)

    line = read_jsonl(tmp_path / "metrics.jsonl")[-1]
    assert list(line["parts"]) == ["d", "g", "d/l1", "<b>", "g/l1"]
    assert [line["optimizers"][name]["lr"] for name in "dg"] == pytest.approx([0.005, 0.02 / 3])
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert board.Scalars("parts/g")[-1].value == pytest.approx(line["parts"]["g"])
    page = (tmp_path / "report.html").read_text()
    assert all(f"Loss: {name}" in page for name in ("d", "g/l1", "&lt;b&gt;"))


def test_the_progress_line_drops_a_part_that_is_no_longer_reported(capsys, monkeypatch):
    monkeypatch.setattr("halfstep.logs.progress._LINE_EVERY_SECONDS", -1)
    progress = Progress(0, 10)
    progress.update(1, 1.0, 1.0, 1.0, {}, None, {"posterior": 70.0, "mel": 1.0})
    progress.update(2, 1.0, 1.0, 1.0, {}, None, {"mel": 1.0})
    assert "(mel 1)" in capsys.readouterr().err.splitlines()[-1]
