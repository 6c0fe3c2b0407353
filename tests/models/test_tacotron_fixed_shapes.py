"""The Tacotrons in fixed shapes, with and without their kernels, against the reference."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from models.tiny_models import SYNTHESIZER_CONFIGS, one_pass, synthesizer
from support import needs_triton

from halfstep.data.batching.plan import steps_per_epoch
from halfstep.data.batching.shaped_plan import DrawnLengths, ShapedPlan
from halfstep.precision.agreement import relative_error
from halfstep.recipes.tacotron import recipe
from halfstep.recipes.tacotron.clips import Batch
from halfstep.recipes.tacotron.fixed_shapes import fix_shapes
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda import shapes
from halfstep.runtime.cuda.kernels import TRITON


def model_and_batch(name, dtype, lengths, symbols):
    """Make a tiny synthesizer, and a batch that is padded as the loader pads it."""
    model, inputs = synthesizer(name, dtype, lengths, symbols)
    for row, (frames, text_length) in enumerate(zip(lengths, symbols, strict=True)):
        inputs.mels[row, frames:] = model.silence
        inputs.text[row, text_length:] = 0
    return model, Batch(*inputs, ids=[""] * len(lengths), seconds=[1.0] * len(lengths))


@pytest.fixture
def _with_filler(monkeypatch):
    """Add a row and five frames to every batch, which tiny sizes would not get."""
    monkeypatch.setattr(shapes, "fixed_rows", lambda rows: rows + 1)
    monkeypatch.setattr(shapes, "fixed_length", lambda frames: frames + 5)


@pytest.mark.usefixtures("_with_filler")
@pytest.mark.parametrize("name", SYNTHESIZER_CONFIGS)
def test_fixed_shapes_give_the_references_loss_gradients_and_buffers(name):
    model, batch = model_and_batch(name, torch.float64, lengths=(11, 18, 4), symbols=(9, 6, 11))
    fixed = one_pass(model, recipe.loss, fix_shapes(model, batch))
    model.use_reference = True
    torch.testing.assert_close(fixed, one_pass(model, recipe.loss, batch), atol=1e-8, rtol=1e-8)


@needs_triton
@pytest.mark.slow
@pytest.mark.usefixtures("_with_filler")
@pytest.mark.parametrize("name", ["tacotron2", "cloning"])
def test_the_whole_pass_in_kernels_equals_the_reference(name):
    model, batch = model_and_batch(name, torch.float32, lengths=(7, 4), symbols=(3, 5))
    with fast_paths.enabled(frozenset({TRITON.name})):
        fixed = one_pass(model, recipe.loss, fix_shapes(model, batch))
    model.use_reference = True
    reference = one_pass(model, recipe.loss, batch)
    gradients = [list(result.pop("gradients").values()) for result in (fixed, reference)]
    assert 0 < relative_error(*gradients) < 1e-4
    torch.testing.assert_close(fixed, reference, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("distribution", ["uniform", "log-normal"])
@pytest.mark.parametrize("batch_seconds", [80, 210, 600])
def test_an_epoch_of_1_to_20_s_has_few_graphs_and_little_padding(distribution, batch_seconds):
    rng = np.random.default_rng(0)
    if distribution == "uniform":
        seconds = rng.uniform(1, 20, 3000)
    else:
        seconds = rng.lognormal(np.log(5.5), 0.6, 3000).clip(1, 20)
    frames = (80 * seconds).astype(np.int64)
    symbols = (rng.uniform(10, 20, len(seconds)) * seconds).astype(np.int64)
    step_count = steps_per_epoch(seconds, batch_seconds)
    plan = ShapedPlan(DrawnLengths(frames, 80, frames), step_count, seed=0, epoch=0)

    def fixed_shape(clips):
        text = torch.empty(len(clips), symbols[clips].max())
        mels = torch.empty(len(clips), frames[clips].max(), 1)
        batch = Batch(text, symbols[clips].tolist(), mels, frames[clips].tolist(), None, [], [])
        fixed = fix_shapes(SimpleNamespace(silence=0.0, r=1), batch)
        return (*fixed.mels.shape[:2], fixed.text.shape[1])

    fixed_shapes = [fixed_shape(plan[step]) for step in range(len(plan))]
    assert len(set(fixed_shapes)) <= 40
    assert frames.sum() / sum(rows * time for rows, time, _ in fixed_shapes) >= 0.88
