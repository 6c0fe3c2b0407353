"""Choosing between a finished run's best checkpoint and an average of its last ones."""

import signal

import numpy as np
import pytest
import torch
from support import one_example_recipe

from halfstep import RunOptions
from halfstep.checkpoint import bundle
from halfstep.engine.fit import fit
from halfstep.engine.run.context import Run
from halfstep.engine.run.selection import selection_bias


def test_the_selection_bias_is_twice_the_scatter_whatever_the_trend():
    noise = np.random.default_rng(0).normal(0, 0.5, 4000)
    falling = noise - np.arange(4000)
    assert selection_bias(list(enumerate(falling))) == pytest.approx(1, rel=0.1)


def test_a_few_scores_have_no_selection_bias():
    noise = np.random.default_rng(0).normal(0, 0.5, 6)
    assert selection_bias(list(enumerate(noise))) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("lead", "checkpoints_in_the_winner"), [(1, 5), (9, 1)])
def test_the_best_checkpoint_must_beat_the_average_by_more_than_chance(
    tmp_path, lead, checkpoints_in_the_winner
):
    during_training = [10.5, 9.5] * 6
    during_training[6] -= lead
    of_two_averages = [10, 10]
    scores = iter(during_training + of_two_averages)
    recipe = one_example_recipe(evaluate=lambda model: {"loss": float(next(scores))})
    options = RunOptions(out=tmp_path, steps=600, precision="fp32", workers=0)
    fit(recipe, options, on_start=lambda: None)
    assert len(bundle.read(tmp_path / "best").state["steps"]) == checkpoints_in_the_winner


def fit_steps(recipe, run, steps):
    options = RunOptions(out=run, steps=steps, validate_every_steps=1, precision="fp32", workers=0)
    return fit(recipe, options, on_start=lambda: None)


def test_a_checkpoint_is_scored_again_only_by_a_later_start(tmp_path, capsys):
    scores = iter([1.0, 2.0])
    recipe = one_example_recipe(evaluate=lambda model: {"loss": next(scores)})
    assert fit_steps(recipe, tmp_path, 1) == {"loss": 1.0}
    assert "Choosing the best model" not in capsys.readouterr().err

    recipe = one_example_recipe(evaluate=lambda model: {"loss": next(scores)})
    assert fit_steps(recipe, tmp_path, 1) == {"loss": 2.0}
    assert capsys.readouterr().err.count("Choosing the best model") == 1


def test_checkpoints_with_another_scheduled_setting_are_not_averaged(tmp_path):
    recipe = one_example_recipe(evaluate=lambda model: {"loss": 1.0})
    recipe.model.register_buffer("reduction", torch.tensor(7))
    recipe.prepare = lambda model, step, _total: model.reduction.fill_(7 if step < 3 else 2)
    recipe.scheduled_buffers = ["reduction"]
    fit_steps(recipe, tmp_path, 5)
    best = bundle.read(tmp_path / "best")
    assert best.state["steps"] == [4, 5]
    assert best.tensors["model"]["reduction"] == 2


def test_a_signal_is_acknowledged_before_the_validation_ends(tmp_path, capfd):
    heard = []

    def evaluate(_model):
        signal.raise_signal(signal.SIGINT)
        heard.append(capfd.readouterr().err)
        return {"loss": 1.0}

    with pytest.raises(SystemExit):
        fit_steps(one_example_recipe(evaluate=evaluate), tmp_path, 3)
    [messages] = heard
    assert "Got SIGINT. The run will save and stop after" in messages


def test_a_signal_during_the_last_save_stops_the_run_before_it_chooses(tmp_path, monkeypatch):
    save = Run.save

    def signalled_save(run, wait, only_if_new=False):
        if wait and run.state.step == 3:
            signal.raise_signal(signal.SIGTERM)
        save(run, wait, only_if_new)

    recipe = one_example_recipe(evaluate=lambda _model: {"loss": 1.0})
    with monkeypatch.context() as patch:
        patch.setattr(Run, "save", signalled_save)
        with pytest.raises(SystemExit):
            fit_steps(recipe, tmp_path, 3)
    assert not (tmp_path / "best").exists()

    fit_steps(recipe, tmp_path, 3)
    assert bundle.read(tmp_path / "best").state["steps"]
