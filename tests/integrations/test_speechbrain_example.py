"""The worked example for SpeechBrain against a plain ``Brain``."""

import runpy

import pytest
import torch
from framework_rig import run_out_of_memory_above, seed_all, weights
from support import ROOT, assert_same_weights

sb = pytest.importorskip("speechbrain")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

EXAMPLE = ROOT / "examples/speechbrain_brain.py"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def fit(example, base, *, prepare=None, folder=None):
    seed_all(0)
    modules = example["make_modules"]()
    if prepare:
        prepare(modules)
    brain_class = type("Brain", (example["CtcRecipe"], base), {"default_precision": "fp32"})
    brain = brain_class(
        modules,
        opt_class=torch.optim.Adam,
        run_opts={"device": "cpu", "grad_accumulation_factor": 3},
        checkpointer=folder and sb.utils.checkpoints.Checkpointer(folder),
    )
    loading = {"batch_size": 4, "shuffle": True}
    brain.fit(range(2), example["make_dataset"](), train_loader_kwargs=loading, progressbar=False)
    return brain


def test_the_weights_are_those_of_a_plain_brain(example):
    theirs = fit(example, sb.Brain)
    ours = fit(example, example["HalfstepBrain"])
    assert ours.optimizer_step == theirs.optimizer_step == 2
    assert_same_weights(weights(ours.modules), weights(theirs.modules))
    assert ours.modules.normalize.count == theirs.modules.normalize.count


def test_what_fits_in_memory_is_found_and_resumed(example, tmp_path):
    def limit(modules):
        run_out_of_memory_above(modules["encoder"], rows=2)

    first = fit(example, example["HalfstepBrain"], prepare=limit, folder=tmp_path)
    assert {event.kind for event in first.guard.events} == {"memory", "split"}
    assert not any("examples" in event.details for event in first.guard.events)
    first.checkpointer.save_checkpoint()
    second = fit(example, example["HalfstepBrain"], folder=tmp_path)
    assert list(map(str, second.guard.events)) == list(map(str, first.guard.events))


def test_the_example_runs_and_names_its_bad_clip(capsys):
    brain = runpy.run_path(str(EXAMPLE), run_name="__main__")["brain"]
    assert "Bad data in clip-5:" in capsys.readouterr().err
    assert brain.optimizer_step == 8
    assert brain.modules.normalize.glob_mean.isfinite().all()
    assert all(parameter.isfinite().all() for parameter in brain.modules.parameters())
