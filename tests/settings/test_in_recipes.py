"""The settings in every built-in recipe, on a fake GPU, and in several processes."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import soundfile
import torch
import toy_recipes
from checkpoints import save_ctc, save_whisper
from ctc_checkpoints import save_parakeet
from expect import succeed
from support import assert_same_weights, finish, torchrun, untimed_metrics

from halfstep import UsageError
from halfstep.checkpoint import bundle
from halfstep.checkpoint.bundle import Bundle
from halfstep.checkpoint.store import CheckpointStore
from halfstep.optim.averaging import WeightAverage
from halfstep.recipes import building, registry
from halfstep.recipes.capabilities import Embedder, Recogniser
from halfstep.recipes.settings import dropout, freezing
from halfstep.recipes.store import saved
from halfstep.runtime import seeding, trees

pytestmark = pytest.mark.slow

SOURCES = {
    "wav2vec2": save_ctc,
    "whisper": partial(save_whisper, seconds=3, timed=True),
    "pretrained": save_parakeet,
}


def newest(run):
    store = CheckpointStore(run)
    return bundle.read(store.path(store.steps()[-1])).tensors


@pytest.fixture
def options_of(voices, tmp_path):
    """Gives the options of a built-in recipe at its smallest."""

    def make(name, **settings):
        values = {"data": (voices,), "preset": "tiny"}
        if name in SOURCES:
            source = tmp_path / "source"
            if not source.exists():
                SOURCES[name](source)
            values = {"data": (voices,), "start_from": source, "no_forgetting_check": True}
        if name == "whisper":
            values |= {"language": "en", "replay": (voices,), "no_normalise": True}
        return registry.options_for(name, values | settings)

    return make


def first_batch(recipe):
    [batch] = recipe.data.load([np.arange(min(len(recipe.data.lengths), 6))], seed=0, epoch=0)
    return batch


def gradients_of(recipe, batch):
    """Give the gradient of the recipe's last loss, by parameter."""
    loss = list(recipe.loss.values())[-1] if isinstance(recipe.loss, dict) else recipe.loss
    recipe.model.zero_grad()
    with seeding.seeded(0):
        next(trees.tensors(loss(recipe.model, batch))).backward()
    return {name: p.grad for name, p in recipe.model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_freezing_dropout_and_noise_reach_the_recipe(name, options_of, tmp_path):
    recipe = building.build(name, options_of(name))
    batch = first_batch(recipe)
    whole = gradients_of(recipe, batch)

    norms = [n for n, m in recipe.model.named_modules() if getattr(m, "track_running_stats", False)]
    names = [name for name in whole if name.rpartition(".")[0] not in norms]
    for frozen in (names[::2], names[1::2], names[: len(names) // 2]):
        freezing.freeze(recipe.model, frozen)
        expected = {name: gradient for name, gradient in whole.items() if name not in frozen}
        torch.testing.assert_close(gradients_of(recipe, batch), expected, rtol=1e-3, atol=1e-3)
        for key in frozen:
            recipe.model.get_parameter(key).requires_grad_()

    spec = registry.spec(name)
    if not spec.has_dropout:
        with pytest.raises(UsageError, match="no dropout layer"):
            building.build(name, options_of(name, data=(tmp_path / "unread",), dropout=0.1))
    else:
        dropout.set_rate(recipe.model, 0.3)
        dropped = gradients_of(recipe, batch)
        assert any(not torch.allclose(dropped[key], whole[key]) for key in dropped.keys() & whole)

    if spec.offers(Recogniser) or spec.offers(Embedder):
        noise = tmp_path / "noise.wav"
        soundfile.write(noise, np.random.default_rng(0).normal(0, 0.1, 8000), 8000)
        quiet, loud = (
            first_batch(building.build(name, options_of(name, noise=(noise,), noise_snr=(snr,))))
            for snr in (100, 0)
        )
        pairs = zip(trees.tensors(quiet), trees.tensors(loud), strict=True)
        assert any(not torch.equal(*pair) for pair in pairs)


def test_a_run_from_imported_moments_takes_another_lr_and_decay(cli, voices, tmp_path):
    def train(out, *flags):
        quick = ("--precision", "fp32", "--workers", 0, "--schedule", "constant", "--warmup", 0)
        succeed(cli, "train", "speaker-encoder", voices, "--out", tmp_path / out, *quick, *flags)

    train("first", "--preset", "tiny", "--steps", 1)
    source = saved.read_model(tmp_path / "first")
    moments = {f"linear.bias/{name}": torch.ones(16) for name in ("exp_avg", "exp_avg_sq")}
    moments["linear.bias/step"] = torch.tensor(100.0)
    model = tmp_path / "imported"
    bundle.write(model, Bundle({}, {"model": source.weights, "optimizer": moments}))
    for file in (tmp_path / "first").glob("*.json"):
        if not (model / file.name).exists():
            shutil.copy(file, model)

    train("run", "--from", model, "--steps", 1, "--lr", 0.001)
    train("run", "--steps", 2, "--lr", 0.002, "--weight-decay", 0.25, "--accept-changes")
    train("run", "--steps", 3)
    lines = untimed_metrics(tmp_path / "run")
    assert [line["lr"] for line in lines if "lr" in line] == [0.001, 0.002, 0.002]
    store = CheckpointStore(tmp_path / "run")
    assert '"weight_decay": 0.25' in json.dumps(bundle.read(store.path(3)).state)


@pytest.mark.parametrize("shard", ["optimizer", "model"])
def test_two_processes_go_on_with_the_average_of_one(cli, toy, tmp_path, shard):
    flags = ("--ema", 0.5, "--freeze", "stem", "--dropout", 0, "--max-duration", 4, "--lr", 0.002)
    flags += ("--optimizer", "muon", "--validate-every-steps", 2, "--schedule", "constant")
    flags += ("--warmup", 0)
    succeed(cli, *toy("two", *flags, "--steps", 2))
    limit = ("--time-limit", "2m") if shard == "model" else ()
    finish(torchrun(2, "-m", "halfstep", *toy("two", "--shard", shard, "--steps", 6, *limit)))
    steps = json.loads((tmp_path / "two/config.json").read_text())["options"]["steps"]
    succeed(cli, *toy("one", *flags, "--steps", max(steps, 2)))

    assert_same_weights(newest(tmp_path / "two")["ema"], newest(tmp_path / "one")["ema"], 1e-4)
    best_of_two, best_of_one = (saved.read_model(tmp_path / out).weights for out in ("two", "one"))
    assert_same_weights(best_of_two, best_of_one, 1e-4)
    scores_of_two, scores_of_one = (
        [line["valid_loss"] for line in untimed_metrics(tmp_path / out) if "valid_loss" in line]
        for out in ("two", "one")
    )
    assert scores_of_two == pytest.approx(scores_of_one, rel=1e-4)


def test_the_average_costs_a_gpu_one_call_and_no_wait(fake_gpu):
    model = toy_recipes.Network().to("cuda")
    average = WeightAverage(model, model.parameters, decay=0.9)
    average.follow(1)
    with fake_gpu.counting() as counts:
        average.follow(2)
    assert (len(counts.host_calls), len(counts.waits)) == (1, 0)


def test_a_gpu_that_queues_its_update_has_the_average_of_a_cpu(fake_gpu, cli, toy, tmp_path):
    flags = ("--steps", 6, "--ema", 0.5, "--freeze", "stem", "--dropout", 0, "--clip-norm", 0.1)
    flags += ("--validate-every-steps", 3)
    for device in ("cuda", "cpu"):
        succeed(cli, *toy(device, *flags, "--device", device))
    assert_same_weights(newest(tmp_path / "cuda")["ema"], newest(tmp_path / "cpu")["ema"], 1e-5)
