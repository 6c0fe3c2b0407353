"""The flags that halfstep applies to any recipe: optimizer, schedule, dropout, freezing, EMA."""

import itertools
import json
import math
import os
import signal

import pytest
import torch
import toy_recipes
from expect import refusal, succeed
from safetensors.torch import load_file
from support import assert_same_weights, read_jsonl

from halfstep import RunOptions
from halfstep.checkpoint import bundle
from halfstep.checkpoint.store import CheckpointStore
from halfstep.optim.muon import Muon
from halfstep.recipes import building
from halfstep.recipes.settings import optimizer
from halfstep.recipes.store import saved


def stored_options(run):
    return json.loads((run / "config.json").read_text())["options"]


def tensors(run, step=None):
    store = CheckpointStore(run)
    return bundle.read(store.path(step or store.steps()[-1])).tensors


def curve(run, name):
    return [line[name] for line in read_jsonl(run / "metrics.jsonl") if name in line]


def built(**settings):
    return building.build(f"{toy_recipes.__file__}:build", RunOptions(**settings))


def stop_once_at(hooks, stop_step):
    def prepare(_model, step, _total):
        if step == stop_step:
            hooks.clear()
            os.kill(os.getpid(), signal.SIGTERM)

    hooks["prepare"] = prepare


def test_the_config_and_the_report_have_every_value_in_use(cli, toy, tmp_path):
    succeed(cli, *toy("run", "--steps", 25, "--clip-norm", 0.75))

    expected = {"optimizer": "adamw", "weight_decay": 0.02, "schedule": "wsd", "warmup": 2}
    expected |= {"clip_norm": 0.75, "dropout": 0.1, "keep_checkpoints": 5, "lr": 0.01}
    expected |= {"validate_every_steps": 50}
    assert expected.items() <= stored_options(tmp_path / "run").items()
    page = (tmp_path / "run/report.html").read_text()
    assert all("--" + name.replace("_", "-") in page for name in expected)


def test_spelling_out_the_defaults_changes_no_bit_and_no_resume(cli, toy, tmp_path):
    defaults = ("--optimizer", "adamw", "--weight-decay", 0.02, "--schedule", "wsd")
    defaults += ("--warmup", 2, "--clip-norm", 5, "--dropout", 0.1)
    succeed(cli, *toy("plain", "--steps", 25))
    succeed(cli, *toy("spelled", "--steps", 25, *defaults))
    assert_same_weights(
        tensors(tmp_path / "spelled")["model"], tensors(tmp_path / "plain")["model"]
    )

    succeed(cli, *toy("plain", "--steps", 50, *defaults))
    assert stored_options(tmp_path / "plain")["warmup"] == 4  # it is still the recipe's share


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "value", "was"),
    [
        ("--weight-decay", 0.5, "0.02"),
        ("--warmup", 3, "0.32"),
        ("--schedule", "cosine", "wsd"),
        ("--clip-norm", 0, "5.0"),
        ("--dropout", 0.4, "0.1"),
    ],
)
def test_a_resume_changes_a_setting_only_with_consent(cli, toy, tmp_path, flag, value, was):
    for out in ("same", "changed"):
        succeed(cli, *toy(out, "--steps", 4))
    assert f"{flag} was {was}" in refusal(cli, *toy("changed", "--steps", 50, flag, value))

    succeed(cli, *toy("changed", "--steps", 80, flag, value, "--accept-changes"))
    assert f"{flag} was {was}" in (tmp_path / "changed/events.jsonl").read_text()
    succeed(cli, *toy("same", "--steps", 80))
    assert curve(tmp_path / "changed", "loss")[5:] != curve(tmp_path / "same", "loss")[5:]
    succeed(cli, *toy("changed", "--steps", 81))
    assert stored_options(tmp_path / "changed")[flag[2:].replace("-", "_")] == value


@pytest.mark.parametrize(
    ("schedule", "factor"),
    [
        ("constant", lambda step: 1),
        ("linear", lambda step: 1 - (step - 4) / 16),
        ("cosine", lambda step: (1 + math.cos(math.pi * (step - 4) / 16)) / 2),
        ("inverse-sqrt", lambda step: math.sqrt(4 / (step + 1))),
    ],
)
def test_the_learning_rate_follows_the_schedule(cli, toy, tmp_path, schedule, factor):
    succeed(cli, *toy("run", "--steps", 20, "--schedule", schedule, "--warmup", 0.2))
    expected = [0.25, 0.5, 0.75, 1, *map(factor, range(4, 20))]
    assert curve(tmp_path / "run", "lr") == pytest.approx([0.01 * one for one in expected])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ("with_own_schedule", ("--warmup", 5), "Give --schedule too"),
        ("gan", ("--dropout", 0.1), "no dropout layer"),
        ("gan", ("--freeze", "d"), "the optimizer 'd' nothing to train"),
        ("build", ("--freeze", "*"), "nothing to train"),
        ("build", ("--freeze", "head", "encoder"), "'encoder' matches nothing"),
        ("build", ("--freeze", "block"), "blocks.*.weight"),
        ("build", ("--dropout", 1), "less than 1"),
        ("build", ("--ema", 999), "less than 1"),
        ("build", ("--warmup", 2.5), "whole steps"),
        ("build", ("--noise", "."), "loads its own audio"),
        ("build", ("--noise-snr", 5), "--noise, which is not given"),
        ("build", ("--time-limit", 30), "such as 2h"),
    ],
)
def test_what_cannot_be_honoured_is_refused(cli, toy, tmp_path, recipe, flags, message):
    assert message in refusal(cli, *toy("run", *flags, recipe=recipe))
    assert not (tmp_path / "run").exists()


def test_both_optimizers_of_a_gan_get_the_settings(cli, toy, tmp_path):
    succeed(cli, *toy("plain", "--steps", 2, recipe="gan"))
    assert stored_options(tmp_path / "plain")["weight_decay"] == {"d": 0.1, "g": 0.01}

    settings = RunOptions(optimizer="sgd", weight_decay=0.3, lr=0.1)
    recipe = building.build(f"{toy_recipes.__file__}:gan", settings)
    for one, lr in zip(recipe.optimizer.values(), (0.02, 0.01), strict=True):
        assert type(one) is torch.optim.SGD
        assert [(g["lr"], g["weight_decay"]) for g in one.param_groups] == [(lr, 0.3)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", "adafactor", "sgd"])
def test_another_optimizer_learns_and_resumes_exactly(cli, toy, hooks, tmp_path, name):
    flags = ("--steps", 30, "--optimizer", name, "--lr", 0.02)
    succeed(cli, *toy("whole", *flags))
    stop_once_at(hooks, 11)
    cli(*toy("parts", *flags))
    assert "another model" in refusal(cli, *toy("parts", "--optimizer", "adamw"))
    succeed(cli, *toy("parts"))

    assert_same_weights(tensors(tmp_path / "parts")["model"], tensors(tmp_path / "whole")["model"])
    losses = curve(tmp_path / "whole", "loss")
    assert sum(losses[-6:]) < 0.7 * sum(losses[:6])


def test_muon_takes_only_the_hidden_matrices_and_decay_spares_vectors():
    recipe = built(optimizer="muon", weight_decay=0.3)
    groups = recipe.optimizer.param_groups
    [orthogonal] = [group["params"] for group in groups if group["orthogonal"]]
    assert set(orthogonal) == {block.weight for block in recipe.model.blocks}
    assert {(p.ndim, g["weight_decay"]) for g in groups for p in g["params"]} == {(2, 0.3), (1, 0)}


def test_an_optimizer_without_decay_gets_it_on_its_matrices():
    layer = torch.nn.Linear(2, 2)
    before = [parameter.clone() for parameter in layer.parameters()]
    muon = Muon([{"params": list(layer.parameters())}], lr=0.1, weight_decay=0.0)
    optimizer.set_weight_decay(muon, 2.0)
    for parameter in layer.parameters():
        parameter.grad = torch.zeros_like(parameter)
    muon.step()
    torch.testing.assert_close(layer.weight, 0.8 * before[0])
    assert torch.equal(layer.bias, before[1])


def test_what_is_frozen_stays_as_it_was_with_its_batch_norm(cli, toy, tmp_path):
    flags = ("--freeze", "stem", "--freeze", "blocks.[01]", "--weight-decay", 0.5)
    status, _, messages = cli(*toy("run", "--steps", 6, *flags))
    assert status == 0
    assert "freezes 2,112 parameters: blocks.0, blocks.1." in messages

    initial = built().model.state_dict()
    trained = tensors(tmp_path / "run")
    moved = {key for key, x in trained["model"].items() if not torch.equal(x, initial[key])}
    assert moved == {"blocks.2.weight", "blocks.2.bias", "head.weight", "head.bias"}
    assert sum("exp_avg_sq" in key for key in trained["optimizer"]) == len(moved)
    assert "another model" in refusal(cli, *toy("run", "--freeze", "stem"))


def test_a_pattern_matches_at_any_depth_if_not_from_the_root():
    model = built(freeze=("bias",)).model
    assert all(p.requires_grad == name.endswith("weight") for name, p in model.named_parameters())


def test_the_average_is_what_is_validated_chosen_and_loaded(cli, toy, tmp_path):
    flags = ("--steps", 4, "--save-every-steps", 1, "--validate-every-steps", 4)
    succeed(cli, *toy("plain", *flags))
    succeed(cli, *toy("run", "--ema", 0.3, *flags))
    run = tmp_path / "run"
    assert_same_weights(tensors(run)["model"], tensors(tmp_path / "plain")["model"])

    expected = tensors(run, 1)["model"]["head.weight"]
    for step, decay in ((2, 3 / 12), (3, 0.3), (4, 0.3)):
        expected = decay * expected + (1 - decay) * tensors(run, step)["model"]["head.weight"]
    for path in (run, run / "best", CheckpointStore(run).path(4)):
        torch.testing.assert_close(saved.read_model(path).weights["head.weight"], expected)
    model = toy_recipes.Network().eval()
    model.load_state_dict(load_file(run / "best/model.safetensors"))
    assert curve(run, "valid_loss") == [toy_recipes.evaluate(model)["loss"]]


def test_the_average_resumes_exactly_and_passes_over_skipped_steps(cli, toy, hooks, tmp_path):
    flags = ("--ema", "--steps", 12, "--validate-every-steps", 5)
    succeed(cli, *toy("whole", *flags))
    stop_once_at(hooks, 6)
    cli(*toy("parts", *flags))
    succeed(cli, *toy("parts"))
    assert stored_options(tmp_path / "parts")["ema"] == 0.999
    assert_same_weights(tensors(tmp_path / "parts")["ema"], tensors(tmp_path / "whole")["ema"])

    seen = []
    hooks["prepare"] = lambda _model, step, _total: seen.append(step)
    hooks["loss"] = lambda total: total * math.nan if seen == [0, 1, 2] else total
    succeed(cli, *toy("skips", "--ema", 0.2, "--steps", 3, "--save-every-steps", 1))
    assert seen == [0, 1, 2, 2]
    before, after = tensors(tmp_path / "skips", 2), tensors(tmp_path / "skips", 3)
    expected = 0.2 * before["ema"]["head.weight"] + 0.8 * after["model"]["head.weight"]
    torch.testing.assert_close(after["ema"]["head.weight"], expected)


def test_a_rollback_finds_its_checkpoint_and_takes_the_average_back(cli, toy, hooks, tmp_path):
    def explode(model, step, _total):
        if step == 42:
            hooks.clear()
            with torch.no_grad():
                model.head.weight.mul_(1e6)

    hooks["prepare"] = explode
    flags = ("--ema", "--rollbacks", 1, "--keep-checkpoints", 1, "--save-every-steps", 5)
    succeed(cli, *toy("run", "--steps", 90, *flags))
    assert "divergence" in [event["kind"] for event in read_jsonl(tmp_path / "run/events.jsonl")]
    assert tensors(tmp_path / "run")["ema"]["head.weight"].abs().max() < 2


@pytest.mark.parametrize(("count", "kept"), [(2, [2, 18, 20]), (7, [2, *range(8, 21, 2)])])
def test_the_newest_checkpoints_are_kept_and_the_best(cli, toy, hooks, tmp_path, count, kept):
    hooks["evaluate"] = itertools.count(0, 100).__next__
    flags = ("--steps", 20, "--validate-every-steps", 2, "--keep-checkpoints", count)
    status, _, messages = cli(*toy("run", *flags))
    assert status == 0 and "Skipping" not in messages
    assert CheckpointStore(tmp_path / "run").steps() == kept
    lines = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [line["step"] for line in lines if "valid_loss" in line] == list(range(2, 21, 2))


def test_a_recipe_keeps_its_own_flags_of_the_same_names(cli, toy, tmp_path):
    own = ("--warmup", "fast", "--dropout", 9, "--ema", "--noise", 0.5, "--time-limit", 1)
    status, output, _ = cli(*toy("own", "--steps", 5, *own, recipe="OWN"))
    assert status == 0
    assert "fast 9.0 True 0.5 0.5 a property a method" in output
    succeed(cli, *toy("plain", "--steps", 5))
    assert_same_weights(tensors(tmp_path / "own")["model"], tensors(tmp_path / "plain")["model"])

    succeed(cli, *toy("own", "--steps", 6, "--weight-decay", 0.7, recipe="OWN"))
    expected = {"weight_decay": 0.7, "warmup": "fast", "time_limit": 1, "clip_norm": 5}
    assert expected.items() <= stored_options(tmp_path / "own").items()
    assert "Leave it out" in refusal(cli, *toy("own", "--optimizer", "sgd", recipe="OWN"))
