"""wav2vec2, its relatives, Parakeet and Whisper train in CUDA graphs as they do eagerly.

Each test runs on the fake GPU, and with the marker ``gpu`` on a real one.
"""

import numpy as np
import pytest
import torch
from checkpoints import ctc_config, save_ctc, save_whisper
from ctc_checkpoints import save_parakeet
from graphed_runs import ALL_PATHS, assert_same_state, state_of
from support import needs_triton
from workloads import build_recipe, recipe_stepper

from halfstep.data.features import batch_waveform
from halfstep.runtime import seeding
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.cuda.kernels import KERNEL_PATHS, TRITON

MODELS = ["wav2vec2", "wav2vec2 LoRA", "hubert", "wavlm", "whisper", "whisper LoRA"]
MODELS += ["whisper timed", "whisper timed LoRA", "parakeet", "parakeet LoRA"]
STEPS = [[0, 1], [2], [1, 0], [2]]
"""The clips of each step. A batch in another order has the same shapes, and other values."""


def recipe_of(model, corpus, folder):
    kind = model.split()[0]
    if kind == "whisper":
        name = "whisper"
        is_timed = "timed" in model  # which gives it windows and a teacher
        save_whisper(folder, seconds=12, timed=is_timed, dropout=0.1, encoder_layerdrop=0.3)
        options = {"language": "de" if is_timed else "en"}  # English would download voices
    elif kind == "parakeet":
        name = "pretrained"
        save_parakeet(folder, dropout=0.1, attention_dropout=0.1)
        options = {}
    else:
        name = "wav2vec2"
        save_ctc(folder, ctc_config(kind, stable=kind == "wavlm", layerdrop=0.3))
        options = {}
    seeding.reseed(0)
    is_lora = model.endswith("LoRA")
    return build_recipe(
        name, data=(corpus,), device="cuda", start_from=folder, lora=is_lora, **options
    )


def trained(recipe, precision, paths):
    """Give the state after some steps with these fast paths."""
    with recipe_stepper(recipe, precision, lr_factor=10, seed=0, deterministic=True) as stepper:
        stepper._run.state.paths = sorted(paths)
        stepper._run.state.next_watch = 10**6  # no traced steps
        stepper._transaction.tuner.has_reported_costs = True
        by_length = np.argsort(recipe.data.lengths)
        for clips in STEPS:
            report = stepper.step(*recipe.data.load([by_length[clips]], seed=0, epoch=0))
            assert report.applied
        assert stepper._run.state.paths == sorted(paths)
        return state_of(stepper)


def assert_graphs_change_no_bit(model, precision, corpus, folder, kernel_paths):
    paths = {*ALL_PATHS, *kernel_paths}
    graphed = trained(recipe_of(model, corpus, folder), precision, paths)
    eager = trained(recipe_of(model, corpus, folder), precision, paths - {GRAPHS.name})
    assert_same_state(graphed, eager)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "precision"),
    [
        ("wav2vec2 LoRA", "bf16"),
        ("wavlm", "bf16"),
        ("parakeet", "bf16"),
        ("whisper", "tf32"),
        ("whisper LoRA", "bf16"),
        ("whisper timed", "bf16"),
    ],
)
def test_graphs_change_no_bit_on_the_fake_gpu(fake_gpu, model, precision, voices, tmp_path):
    batch_waveform._resampler.cache_clear()  # as after a resume, where no trial has filled it
    # The interpreter is slow, and of the kernels a graph needs only CTC's.
    assert_graphs_change_no_bit(model, precision, voices, tmp_path, {TRITON.name})


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("precision", ["bf16", "tf32", "fp16"])
def test_graphs_change_no_bit(model, precision, voices, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    assert_graphs_change_no_bit(model, precision, voices, tmp_path, KERNEL_PATHS)
