"""WaveRNN and the speaker encoder in fixed shapes, with and without their kernels."""

import pytest
import torch
from models.tiny_models import one_pass, perturb, vocoder
from support import needs_triton

from halfstep.models.ge2e import SpeakerEncoder, SpeakerEncoderConfig
from halfstep.models.wavernn.model import MARGIN
from halfstep.recipes.speaker_encoder import groups
from halfstep.recipes.wavernn import crops
from halfstep.recipes.wavernn import recipe as wavernn
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda.kernels import TRITON

with_and_without_triton = pytest.mark.parametrize(
    "paths", [frozenset(), pytest.param(frozenset({TRITON.name}), marks=needs_triton)]
)


def assert_equals_the_reference(model, recipe, batch, paths):
    with fast_paths.enabled(paths):
        fixed = one_pass(model, recipe.loss, recipe.fixed_shapes(model, batch))
    model.use_reference = True
    torch.testing.assert_close(fixed, one_pass(model, recipe.loss, batch), atol=1e-3, rtol=1e-3)


@with_and_without_triton
def test_wavernn_gives_the_references_loss_gradients_and_buffers(paths):
    model = vocoder("raw").float()
    mels = torch.randn(5, 1 + 2 * MARGIN, 7)
    labels = torch.randint(2**model.config.bits, (5, model.config.hop + 1))
    assert_equals_the_reference(model, wavernn, crops.Batch(mels, labels, [""] * 5), paths)


@with_and_without_triton
@pytest.mark.parametrize(("pools", "places"), [("last", [0, 1, 2]), ("mean", [2, 0])])
def test_the_speaker_encoder_gives_the_references_loss_and_gradients(paths, pools, places):
    config = SpeakerEncoderConfig(hidden=6, layers=1, embedding=5, stacked_frames=2, pools=pools)
    model = SpeakerEncoder(config, bands=3)
    perturb(model)
    everyone = [groups.Group("", speaker, torch.randn(2, 7, 3).numpy()) for speaker in (4, 9, 4)]
    assert_equals_the_reference(model, groups, groups.collate(everyone, places), paths)
