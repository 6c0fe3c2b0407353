"""The Tacotrons in fixed shapes, with and without their kernels, against the reference."""

import copy

import pytest
import torch
from models.tiny_models import SYNTHESIZER_CONFIGS, synthesizer
from support import needs_triton

from halfstep.precision.agreement import relative_error, without_dropout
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


def one_pass(model, inputs):
    """Give the loss, its count, the gradients and the buffers after a pass on a copy."""
    model = copy.deepcopy(model)
    with without_dropout(model):
        total, count = recipe.loss(model, inputs)
    total.backward()
    return {
        "total": total.detach(),
        "count": int(count),
        "gradients": {name: parameter.grad for name, parameter in model.named_parameters()},
        "buffers": dict(model.named_buffers()),
    }


@pytest.fixture
def _with_filler(monkeypatch):
    """Add a row and five frames to every batch, which tiny sizes would not get."""
    monkeypatch.setattr(shapes, "fixed_rows", lambda rows: rows + 1)
    monkeypatch.setattr(shapes, "fixed_length", lambda frames: frames + 5)


@pytest.mark.usefixtures("_with_filler")
@pytest.mark.parametrize("name", SYNTHESIZER_CONFIGS)
def test_fixed_shapes_give_the_references_loss_gradients_and_buffers(name):
    model, batch = model_and_batch(name, torch.float64, lengths=(11, 18, 4), symbols=(9, 6, 11))
    fixed = one_pass(model, fix_shapes(model, batch))
    model.use_reference = True
    torch.testing.assert_close(fixed, one_pass(model, batch), atol=1e-8, rtol=1e-8)


@needs_triton
@pytest.mark.usefixtures("_with_filler")
@pytest.mark.parametrize("name", ["tacotron2", "cloning"])
def test_the_whole_pass_in_kernels_equals_the_reference(name):
    model, batch = model_and_batch(name, torch.float32, lengths=(7, 4), symbols=(3, 5))
    with fast_paths.enabled(frozenset({TRITON.name})):
        fixed = one_pass(model, fix_shapes(model, batch))
    model.use_reference = True
    reference = one_pass(model, batch)
    gradients = [list(result.pop("gradients").values()) for result in (fixed, reference)]
    assert 0 < relative_error(*gradients) < 1e-4
    torch.testing.assert_close(fixed, reference, atol=1e-4, rtol=1e-4)
