"""``halfstep replay`` computes the loss that the run trained with, without the run's corpus."""

import numpy as np
import pytest
import torch
from checkpoints import save_whisper
from expect import succeed

from halfstep.engine.loss import loss_and_terms
from halfstep.recipes import loading, registry
from halfstep.recipes.store import saved


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("tacotron2", ["--preset", "tiny", "--no-guided-attention"]),
        ("whisper", ["--from", "pretrained", "--language", "de", "--whole-window"]),
    ],
)
def test_a_replay_obeys_the_flags_that_change_the_loss(
    cli, tones, tmp_path, monkeypatch, recipe, flags
):
    monkeypatch.chdir(tmp_path)
    if recipe == "whisper":
        save_whisper(tmp_path / "pretrained")
    run = tmp_path / "run"
    one_step = ["--steps", 1, "--precision", "fp32", "--workers", 0, "--batch-seconds", 3]
    succeed(cli, "train", recipe, tones, *flags, *one_step, "--out", run)

    trained = loading.rebuild(run, recipe)
    replayed = registry.spec(recipe).for_replay(run, torch.device("cpu"))
    saved.read_model(run).load_into(replayed.model)
    [batch] = trained.data.load([np.arange(2)], seed=0, epoch=0)
    totals = []
    for parts in (trained, replayed):
        torch.manual_seed(0)
        loss, _ = loss_and_terms(parts.loss(parts.model, batch))
        totals.append(loss.total.item())
    assert totals[0] == totals[1]
