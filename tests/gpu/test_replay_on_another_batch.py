"""Each recipe's graph, recorded on one batch and replayed on another, against the reference.

The fake GPU repeats the recorded calls and no Python, so whatever a pass has baked in shows here.
"""

import copy
import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from checkpoints import ctc_config, save_ctc, save_whisper
from ctc_checkpoints import save_parakeet
from gpu_plan import CASES, fixed_inputs, stepper_with_paths
from graphed_runs import assert_same_state, state_of
from workloads import all_fast_paths, build_recipe

from halfstep import Loss
from halfstep.engine.autotune.gradient_check import mean_gradient_on_host
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.precision import agreement
from halfstep.runtime.cuda import shapes
from halfstep.runtime.cuda.graph_inputs import signature
from halfstep.runtime.cuda.graphs import GRAPHS

pytest.importorskip("triton")

LAYERDROP = 0.5
RECORDING_SEED = 0
REPLAY_SEED = 3
FEW_STEPS = {
    "tacotron": {"hop": 800},
    "tacotron2": {"hop": 800},
    "wavernn": {"hop": 16, "bands": 4},
}
"""Triton's interpreter takes a tenth of a second for each step of a recurrence."""


class Outcome(NamedTuple):
    """All that a pass leaves behind, on the host."""

    loss: float
    count: float
    gradients: dict
    buffers: dict


def run_pass(runner, batch, paths, seed):
    names = {parameter: name for name, parameter in runner.model.named_parameters()}
    with runner.transaction(seed):
        attempt = runner.attempt([MicroBatch(batch, (0,))], PassConfig().with_paths(*paths))
        if attempt.error:
            raise attempt.error
        gradients = mean_gradient_on_host(runner, attempt)
        pairs = zip(runner.trainable.parameters(), gradients, strict=True)
        return Outcome(
            loss=attempt.total,
            count=attempt.count,
            gradients={names[weight]: grad for weight, grad in pairs if grad is not None},
            buffers={name: buffer.cpu() for name, buffer in runner.model.named_buffers()},
        )


def check_replay(gpu, runner, recorded_batch, other_batch):
    """Hold a replay to the reference without dropout, and to the eager pass with it."""
    paths = all_fast_paths()
    eager_paths = [name for name in paths if name != GRAPHS.name]

    def replay():
        captures = gpu.captures
        run_pass(runner, recorded_batch, paths, RECORDING_SEED)
        outcome = run_pass(runner, other_batch, paths, REPLAY_SEED)
        assert gpu.captures == captures + 1
        return outcome

    with agreement.without_dropout(runner.model):
        replayed = replay()
        reference = run_pass(runner, other_batch, [], REPLAY_SEED)
    largest = max(gradient.abs().max().item() for gradient in reference.gradients.values())
    torch.testing.assert_close(replayed, reference, rtol=1e-3, atol=1e-5 * largest)

    # The masks depend on the shapes, so only a pass of the same shapes can draw the same ones.
    eager = run_pass(runner, other_batch, eager_paths, REPLAY_SEED)
    torch.testing.assert_close(replay(), eager, rtol=0, atol=0)


def check_steps_of_a_gan(gpu, recipe):
    """Hold whole steps to the eager ones, since each loss's graph needs the update before it."""
    batches = two_batches_of_one_shape(recipe)
    states = []
    for left_out in ([GRAPHS.name], []):
        model, optimizer = copy.deepcopy((recipe.model, recipe.optimizer))
        paths = [name for name in all_fast_paths() if name not in left_out]
        twin = replace(recipe, model=model, optimizer=optimizer)
        stepper = stepper_with_paths(twin, "fp32", paths)
        captures = gpu.captures
        for batch in batches:
            assert not stepper.step(batch).events
        states.append(state_of(stepper))
    assert gpu.captures == captures + len(recipe.loss)
    assert_same_state(*states)


def tiny_recipe(name, corpus, folder):
    case = CASES[name]
    options = dict(case.options)
    if case.recipe == "wav2vec2":
        options["start_from"] = save_ctc(folder, ctc_config(layerdrop=LAYERDROP))
    elif case.recipe == "pretrained":
        options["start_from"] = save_parakeet(folder, dropout=0.1, layerdrop=LAYERDROP)
    elif case.recipe == "whisper":
        options["start_from"] = save_whisper(folder, seconds=2)
        config = folder / "config.json"
        layerdrop = {"encoder_layerdrop": LAYERDROP, "decoder_layerdrop": LAYERDROP}
        config.write_text(json.dumps(json.loads(config.read_text()) | layerdrop))
    else:
        options |= {"preset": "tiny"} | FEW_STEPS.get(case.recipe, {})
    recipe = build_recipe(case.recipe, data=(corpus,), device="cuda", **options)
    with torch.no_grad():  # weights that start at zero, as LoRA's do, would hide other gradients
        for parameter in recipe.model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return recipe


def two_batches_of_one_shape(recipe):
    """Find short batches that differ in their clips, their longest and, if they may, their rows."""
    shortest_first = np.argsort(recipe.data.lengths, kind="stable")

    def load(indices):
        [batch] = recipe.data.load([indices], seed=0, epoch=0)
        return batch, signature(fixed_inputs(recipe, batch))

    for rows in (3, 4):
        for start in range(min(len(shortest_first) - 8, 32)):
            recorded, recorded_shape = load(shortest_first[start + 4 : start + 8])
            other, other_shape = load(shortest_first[start : start + rows])
            if recorded_shape == other_shape:
                return recorded, other
    raise AssertionError("no two batches share a graph")


@pytest.fixture
def coarse_shapes(monkeypatch):
    """Sizes are powers of two, so that tiny batches have padding in every dimension."""
    monkeypatch.setattr(shapes, "_on_grid", lambda size: 1 << (size - 1).bit_length())


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_replay_on_another_batch_is_the_reference(
    name, fake_gpu, coarse_shapes, voices, tmp_path
):
    recipe = tiny_recipe(name, voices, tmp_path)
    if isinstance(recipe.loss, dict):
        check_steps_of_a_gan(fake_gpu, recipe)
        return
    runner = Runner(recipe.model, recipe.optimizer, recipe.loss, fixed_shapes=recipe.fixed_shapes)
    check_replay(fake_gpu, runner, *two_batches_of_one_shape(recipe))


@pytest.mark.slow
def test_the_small_hifigans_phase_search_can_be_replayed(fake_gpu, voices):
    recipe = build_recipe("hifigan", data=(voices,), device="cuda", preset="small")
    check_steps_of_a_gan(fake_gpu, recipe)


@pytest.mark.parametrize("baked_in", ["nothing", "a length", "a seed"])
def test_the_check_catches_what_is_baked_in(baked_in, fake_gpu):
    on_the_host = {}

    def read(name):  # deeper than the engine looks for changed variables
        return on_the_host[name]

    def fixed_shapes(model, batch):
        on_the_host["length"] = len(batch)
        on_the_host["noise"] = np.random.random()
        padded = torch.nn.functional.pad(batch, (0, 0, 0, 4 - len(batch)))
        return padded, torch.tensor(len(batch)), torch.tensor(on_the_host["noise"])

    def loss(model, batch):
        if isinstance(batch, torch.Tensor):
            batch = (batch, len(batch), np.random.random())
        rows, length, noise = batch
        if baked_in == "a length" and isinstance(length, torch.Tensor):
            length = read("length")
        if baked_in == "a seed" and isinstance(noise, torch.Tensor):
            noise = read("noise")
        is_real = torch.arange(len(rows), device="cuda") < length
        return Loss((model(rows + noise).square().sum(1) * is_real).sum(), is_real.sum())

    model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout()).to("cuda")
    runner = Runner(model, torch.optim.SGD(model.parameters()), loss, fixed_shapes=fixed_shapes)
    batches = (torch.randn(4, 2), torch.randn(3, 2))
    if baked_in == "nothing":
        check_replay(fake_gpu, runner, *batches)
        return
    with pytest.raises(AssertionError, match="not close"):
        check_replay(fake_gpu, runner, *batches)
