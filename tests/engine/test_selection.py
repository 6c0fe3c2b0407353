import numpy as np
import pytest
import torch
from torch import nn

from halfstep import Examples, Options, Recipe
from halfstep.checkpoint import bundle
from halfstep.engine.fit import fit
from halfstep.engine.run.selection import luck


def test_luck_is_twice_the_scatter_whatever_the_trend():
    noise = np.random.default_rng(0).normal(0, 0.5, 4000)
    assert luck(list(enumerate(noise - np.arange(4000)))) == pytest.approx(1, rel=0.1)
    assert luck(list(enumerate(noise[:6]))) == 0


@pytest.mark.parametrize(("lead", "count"), [(1, 5), (9, 1)])
def test_the_best_checkpoint_must_beat_the_average_by_more_than_luck(tmp_path, lead, count):
    on_the_way = [10 + 0.5 * (-1) ** n - lead * (n == 6) for n in range(12)]
    scores = iter([*on_the_way, min(on_the_way), 10, 10])  # then the best one and two averages
    model = nn.Linear(1, 1)
    recipe = Recipe(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.01),
        loss=lambda model, x: model(x).square().mean(),
        data=Examples([torch.ones(1)], [1.0]),
        evaluate=lambda _: {"loss": float(next(scores))},
    )
    fit(recipe, Options(out=tmp_path, steps=600, precision="fp32", workers=0), lambda: None)
    assert len(bundle.read(tmp_path / "best").state["steps"]) == count
