"""Choosing between a finished run's best checkpoint and an average of its last ones."""

import numpy as np
import pytest
from support import one_example_recipe

from halfstep import RunOptions
from halfstep.checkpoint import bundle
from halfstep.engine.fit import fit
from halfstep.engine.run.selection import selection_bias


def test_the_selection_bias_is_twice_the_scatter_whatever_the_trend():
    noise = np.random.default_rng(0).normal(0, 0.5, 4000)
    falling = noise - np.arange(4000)
    assert selection_bias(list(enumerate(falling))) == pytest.approx(1, rel=0.1)


def test_a_few_scores_have_no_selection_bias():
    noise = np.random.default_rng(0).normal(0, 0.5, 6)
    assert selection_bias(list(enumerate(noise))) == 0


@pytest.mark.parametrize(("lead", "checkpoints_in_the_winner"), [(1, 5), (9, 1)])
def test_the_best_checkpoint_must_beat_the_average_by_more_than_chance(
    tmp_path, lead, checkpoints_in_the_winner
):
    during_training = [10.5, 9.5] * 6
    during_training[6] -= lead
    of_the_best_and_two_averages = [min(during_training), 10, 10]
    scores = iter(during_training + of_the_best_and_two_averages)
    recipe = one_example_recipe(evaluate=lambda model: {"loss": float(next(scores))})
    options = RunOptions(out=tmp_path, steps=600, precision="fp32", workers=0)
    fit(recipe, options, on_start=lambda: None)
    assert len(bundle.read(tmp_path / "best").state["steps"]) == checkpoints_in_the_winner
