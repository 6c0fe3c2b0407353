"""The recurrent models' graphs on the fake GPU: recorded on one batch, and replayed on another."""

import copy

import pytest
import torch
from models.tiny_models import one_pass, synthesizer, vocoder
from support import needs_triton

from halfstep.models.ge2e import SpeakerEncoder, SpeakerEncoderConfig
from halfstep.models.wavernn.model import MARGIN
from halfstep.precision.agreement import relative_error, without_dropout
from halfstep.recipes.speaker_encoder import groups
from halfstep.recipes.tacotron import clips
from halfstep.recipes.tacotron import recipe as tacotron
from halfstep.recipes.tacotron.fixed_shapes import fix_shapes
from halfstep.recipes.wavernn import crops
from halfstep.recipes.wavernn import recipe as wavernn
from halfstep.runtime import fast_paths, trees
from halfstep.runtime.cuda.capture import Recorder
from halfstep.runtime.cuda.kernels import TRITON


def synthesis(name):
    batches = []
    for lengths, symbols in [((5, 2), (2, 3)), ((3, 5), (6, 4))]:
        model, inputs = synthesizer(name, torch.float32, lengths, symbols)
        for row in range(2):
            inputs.mels[row, lengths[row] :] = model.silence
            inputs.text[row, symbols[row] :] = 0
        batches.append(clips.Batch(*inputs, ids=["", ""], seconds=[1.0, 1.0]))
    return model, batches, tacotron.loss, fix_shapes


def vocoding():
    model = vocoder("raw").float()
    batches = []
    for _ in range(2):
        labels = torch.randint(2**model.config.bits, (5, model.config.hop + 1))
        batches.append(crops.Batch(torch.randn(5, 1 + 2 * MARGIN, 7), labels, [""] * 5))
    return model, batches, wavernn.loss, wavernn.fixed_shapes


def embedding():
    model = SpeakerEncoder(SpeakerEncoderConfig(hidden=6, layers=1, pools="mean"), bands=3)
    batches = []
    for speakers in [(1, 2, 3), (4, 9, 4)]:
        everyone = [groups.Group("", speaker, torch.randn(2, 4, 3).numpy()) for speaker in speakers]
        batches.append(groups.collate(everyone, places=[2, 0]))
    return model, batches, groups.loss, groups.fixed_shapes


WORKLOADS = {
    "tacotron2": lambda: synthesis("tacotron2"),
    "sv2tts": lambda: synthesis("sv2tts"),
    "wavernn": vocoding,
    "speaker-encoder": embedding,
}


def on_gpu(tree):
    return trees.map_tensors(lambda tensor: tensor.to("cuda"), tree)


@pytest.mark.slow
@pytest.mark.usefixtures("fake_gpu")
@pytest.mark.parametrize(
    ("paths", "is_half"),
    [
        pytest.param((), False, id="no Triton"),
        pytest.param((TRITON.name,), False, id="Triton", marks=needs_triton),
        pytest.param((TRITON.name,), True, id="Triton in fp16", marks=needs_triton),
    ],
)
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_graph_holds_nothing_of_the_batch_that_it_was_recorded_on(name, paths, is_half):
    model, batches, loss, fixed_shapes = WORKLOADS[name]()
    reference = copy.deepcopy(model)
    reference.use_reference = True
    expected = one_pass(reference, loss, batches[1])["gradients"]

    model.to("cuda")
    first, second = on_gpu(batches)
    inputs = on_gpu(fixed_shapes(model, first))
    gradient = []

    def compute():
        with torch.autocast("cuda", torch.float16, enabled=is_half, cache_enabled=False):
            total, _ = loss(model, inputs)
        gradient[:] = torch.autograd.grad(total, list(model.parameters()))

    with without_dropout(model), fast_paths.enabled(frozenset(paths)):
        replay = Recorder(torch.device("cuda", 0)).record(compute)
    second_inputs = trees.tensors(fixed_shapes(model, second))
    for buffer, tensor in zip(trees.tensors(inputs), second_inputs, strict=True):
        buffer.copy_(tensor)
    replay()
    error = relative_error([x.cpu() for x in gradient], list(expected.values()))
    assert error < (0.05 if is_half else 1e-3)
