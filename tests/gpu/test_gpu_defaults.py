"""The defaults that follow the GPUs and the corpus, and that a run keeps them."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from fake_gpu import GPU
from support import one_example_recipe, read_jsonl

from halfstep import Examples
from halfstep.engine import fit, plan
from halfstep.engine.options import RunOptions
from halfstep.recipes import building, gpu_defaults, registry
from halfstep.recipes.conformer.options import ConformerOptions
from halfstep.recipes.conformer.presets import PRESETS
from halfstep.recipes.spec import GpuDefaults, RecipeSpec
from halfstep.runtime.system import hardware

TONES_HOURS = 40 * 1.1 / 3600


@pytest.mark.parametrize(
    "threshold, given, expected",
    [(0.7, None, "base"), (1.4, None, "small"), (0.7, "tiny", "tiny")],
)
def test_the_preset_is_base_only_for_a_corpus_that_is_large_enough(
    tones, monkeypatch, capsys, threshold, given, expected
):
    monkeypatch.setattr(gpu_defaults, "_MEASURED_UTTERANCES", 16)
    defaults = GpuDefaults(base_from_hours=threshold * TONES_HOURS)
    options = ConformerOptions(data=(tones,), preset=given)
    assert gpu_defaults.with_preset(defaults, options, needs_text=True).preset == expected
    assert (f"the preset is {expected}" in capsys.readouterr().err) == (given is None)


def test_a_synthesizer_that_gets_base_is_told_of_its_mel_settings(tones, capsys):
    options = registry.options_for("tacotron2", {"data": (tones,)})
    gpu_defaults.with_preset(GpuDefaults(base_from_hours=0), options, needs_text=True)
    assert "--features MODEL" in capsys.readouterr().err


@pytest.mark.parametrize("deterministic", [True, False])
def test_cublas_is_made_deterministic_before_a_recipe_can_run_its_model(
    fake_gpu, monkeypatch, deterministic
):
    monkeypatch.setattr(os, "environ", {})
    was_set = []

    def build(_options):
        was_set.append("CUBLAS_WORKSPACE_CONFIG" in os.environ)
        return one_example_recipe()

    spec = RecipeSpec(options=RunOptions, build=build)
    monkeypatch.setattr(registry, "spec", lambda _name: spec)
    building.build("whisper", RunOptions(device="cuda", deterministic=deterministic))
    assert was_set == [deterministic]


def recipe_for(hours, preset="base"):
    """Give a recipe with the Conformer's batch size and length for a corpus of 10 s clips."""
    seconds = np.full(round(360 * hours), 10.0)
    return replace(
        one_example_recipe(),
        data=Examples(range(len(seconds)), seconds),
        evaluate=lambda model: {},
        batch_seconds=PRESETS[preset].batch_seconds(seconds.sum()),
        epochs=PRESETS[preset].epochs(seconds.sum()),
    )


@pytest.mark.parametrize(
    "hours, preset, gpus, batch_seconds, message",
    [
        (960, "base", 1, 2000, ""),
        (960, "base", 8, 4000, "To keep 8 GPU(s) busy"),
        (50, "base", 8, 1800, "To keep 8 GPU(s) busy"),
        (0.7, "small", 1, 20, ""),
        (0.7, "small", 8, 20, "Each of the 8 GPUs gets only 2.5 s"),
    ],
)
def test_the_batch_grows_with_the_gpus_while_enough_updates_are_left(
    capsys, hours, preset, gpus, batch_seconds, message
):
    recipe = recipe_for(hours, preset)
    gpu_defaults.grow_batch(registry.spec("conformer").on_gpus, recipe, gpus)
    assert recipe.batch_seconds == batch_seconds
    messages = capsys.readouterr().err
    assert message in messages
    assert bool(messages) == bool(message)


@pytest.mark.parametrize(
    "steps, gigabytes, interval",
    [(100, 0, 50), (4000, 0, 200), (10**6, 0, 10_000), (4000, 1.5, 450), (600, 3, 120)],
)
def test_a_gpu_validates_less_often_the_longer_the_run_and_the_larger_its_checkpoints(
    steps, gigabytes, interval
):
    model = torch.nn.Linear(int(gigabytes * 1e9 / 12) or 1, 1, bias=False, device="meta")
    recipe = replace(recipe_for(hours=0.1), model=model)
    options = plan.with_validation_on_a_gpu(recipe, RunOptions(steps=steps))
    assert options.validate_every_steps == interval


@pytest.mark.parametrize(
    "cores, quota, shared_gigabytes, ranks, workers",
    [
        (16, "max", 64, 1, 12),
        (64, "max", 64, 8, 6),
        (64, "600000", 64, 1, 4),
        (8, "max", 64, 8, 1),
        (64, "max", 2, 2, 5),
    ],
)
def test_the_workers_share_the_cores_and_the_memory_that_may_be_used(
    monkeypatch, tmp_path, cores, quota, shared_gigabytes, ranks, workers
):
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr(hardware, "_CGROUP", tmp_path)
    monkeypatch.setattr(hardware, "shared_memory_bytes", lambda: shared_gigabytes * 1e9)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: range(cores), raising=False)
    monkeypatch.setattr(fit.multiprocessing, "get_all_start_methods", lambda: ["fork"])
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert fit.default_workers(GPU) == workers


def validated_steps(run):
    return [line["step"] for line in read_jsonl(run / "metrics.jsonl") if "valid_loss" in line]


@pytest.mark.slow
def test_a_run_keeps_its_interval_and_a_cpu_stores_no_gpus_defaults(cli, tones, tmp_path):
    train = ["train", "conformer", tones, "--out", tmp_path, "--workers", 0]
    assert cli(*train, "--preset", "tiny", "--steps", 2, "--validate-every-steps", 2)[0] == 0
    assert cli(*train, "--steps", 5)[0] == 0
    assert validated_steps(tmp_path) == [2, 4, 5]
    assert json.loads((tmp_path / "config.json").read_text())["options"]["valid_precision"] is None


@pytest.mark.slow
def test_a_gpus_defaults_are_printed_and_kept_on_a_cpu(fake_gpu, monkeypatch, cli, tones, tmp_path):
    monkeypatch.setenv("HALFSTEP_FAST_PATHS", "off")
    spec = replace(registry.spec("conformer"), on_gpus=GpuDefaults(busy_seconds=7))
    monkeypatch.setattr(registry, "spec", lambda _name: spec)
    train = ["train", "conformer", tones, "--out", tmp_path, "--workers", 0]
    status, _, messages = cli(*train, "--preset", "tiny", "--steps", 2, "--precision", "bf16")
    assert status == 0, messages
    assert "a step has 7 s of audio" in messages
    assert "Validating and saving every 50 steps" in messages
    assert "again in fp32" not in messages
    assert "in bf16, as it was trained" in cli("evaluate", tmp_path, tones)[2]

    status, _, messages = cli(*train, "--steps", 3, "--device", "cpu")
    assert status == 0, messages
    stored = json.loads((tmp_path / "config.json").read_text())["options"]
    assert stored["batch_seconds"] == 7
    assert stored["validate_every_steps"] == 50
    assert stored["valid_precision"] == "auto"


@pytest.mark.slow
def test_a_model_is_scored_in_the_precision_that_is_asked_for(cli, tones, tmp_path):
    train = ["train", "conformer", tones, "--preset", "tiny", "--steps", 1, "--workers", 0]
    losses = {}
    for precision in ("auto", "fp16"):
        run = tmp_path / precision
        assert cli(*train, "--out", run, "--valid-precision", precision)[0] == 0
        validated = read_jsonl(run / "metrics.jsonl")[-1]["valid_loss"]
        _, output, _ = cli("evaluate", run, tones, "--json", "--precision", precision)
        losses[precision] = [validated, json.loads(output)["loss"]]
    assert losses["fp16"] == pytest.approx(losses["auto"], rel=0.01)
    assert not set(losses["fp16"]) & set(losses["auto"])
