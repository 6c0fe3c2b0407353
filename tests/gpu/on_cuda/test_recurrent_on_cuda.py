"""The recurrent models in fixed shapes on a GPU, where races and half precision can show."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

from halfstep.models.ge2e import SpeakerEncoder, SpeakerEncoderConfig
from halfstep.models.tacotron.tacotron1 import Tacotron, TacotronConfig
from halfstep.models.tacotron.tacotron2 import Tacotron2, Tacotron2Config
from halfstep.models.wavernn import generation
from halfstep.models.wavernn.model import MARGIN, WaveRnn, WaveRnnConfig
from halfstep.precision.agreement import relative_error, without_dropout
from halfstep.precision.formats import Numerics, has_hardware
from halfstep.recipes.speaker_encoder import groups
from halfstep.recipes.tacotron import clips
from halfstep.recipes.tacotron import recipe as tacotron_recipe
from halfstep.recipes.tacotron.fixed_shapes import fix_shapes
from halfstep.recipes.tacotron.presets import SV2TTS
from halfstep.recipes.wavernn import crops
from halfstep.recipes.wavernn import recipe as wavernn_recipe
from halfstep.runtime import fast_paths, trees
from halfstep.runtime.cuda import kernels
from halfstep.runtime.cuda.capture import Recorder

BANDS = 80
SYMBOLS = 40
ROWS = 19
"""More than a tile of 16, and no fixed shape."""
TRITON = frozenset({kernels.TRITON.name})


def synthesis(model_class, config):
    model = model_class(config, SYMBOLS, BANDS)
    model.set_r(min(model.r, 2))
    lengths = [61 - 3 * row for row in range(ROWS)]
    text_lengths = [1 + 4 * row for row in range(ROWS)]
    text = torch.randint(1, SYMBOLS, (ROWS, max(text_lengths)))
    mels = torch.randn(ROWS, max(lengths), BANDS)
    for row in range(ROWS):
        text[row, text_lengths[row] :] = 0
        mels[row, lengths[row] :] = model.silence
    speakers = torch.randn(ROWS, config.speaker) if getattr(config, "speaker", 0) else None
    batch = clips.Batch(text, text_lengths, mels, lengths, speakers, [""] * ROWS, [1.0] * ROWS)
    return model, batch, tacotron_recipe.loss, fix_shapes


def vocoding(mode):
    config = WaveRnnConfig(mode=mode, factors=(2, 3, 5))
    frames = 3
    mels = torch.rand(ROWS, frames + 2 * MARGIN, BANDS)
    labels = torch.randint(2**config.label_bits, (ROWS, frames * config.hop + 1))
    batch = crops.Batch(mels, labels, [""] * ROWS)
    return WaveRnn(config, BANDS), batch, wavernn_recipe.loss, wavernn_recipe.fixed_shapes


def embedding():
    model = SpeakerEncoder(SpeakerEncoderConfig(reads="logs"), BANDS)
    for name, parameter in model.lstm.named_parameters():
        if "weight_ih" in name:  # or all embeddings are the same but for rounding
            torch.nn.init.normal_(parameter, std=0.2)
    mels = 3 * torch.randn(12, 10, 40, BANDS) - 9
    everyone = [groups.Group("", speaker, np.asarray(x)) for speaker, x in enumerate(mels)]
    batch = groups.collate(everyone, places=list(range(9)))
    return model, batch, groups.loss, groups.fixed_shapes


WORKLOADS = {
    "tacotron2": partial(synthesis, Tacotron2, Tacotron2Config()),
    "tacotron": partial(synthesis, Tacotron, TacotronConfig()),
    "sv2tts": partial(synthesis, Tacotron, SV2TTS),
    "wavernn": partial(vocoding, "raw"),
    "speaker-encoder": embedding,
}


class Workload:
    """A model of full size on the GPU, with a short batch."""

    def __init__(self, name, device):
        model, batch, self.loss, fixed_shapes = WORKLOADS[name]()
        self.device = device
        self.model = model.to(device)
        self.batch = self._send(batch)
        self.fixed_batch = self._send(fixed_shapes(self.model, self.batch))

    def _send(self, tree):
        return trees.map_tensors(lambda tensor: tensor.to(self.device), tree)

    def gradient(self, batch, precision, paths=frozenset()):
        """Give the mean loss's gradient, times a loss scale that suits fp16."""
        numerics = Numerics(precision)
        with fast_paths.enabled(paths), numerics.kernels(self.model, self.device):
            with numerics.forward(self.device):
                total, count = self.loss(self.model, batch)
            return torch.autograd.grad(64 * total / count, list(self.model.parameters()))

    def reference_gradient(self, precision):
        """Do the same with PyTorch's own layers."""
        self.model.use_reference = True
        gradient = self.gradient(self.batch, precision)
        self.model.use_reference = False
        return gradient


@pytest.fixture
def device(cuda_rig):
    reason = kernels.unavailable_reason(cuda_rig.device)
    if reason:
        pytest.skip(reason)
    return cuda_rig.device


@pytest.mark.parametrize("precision", ["bf16", "fp32", "tf32", "fp16"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_kernels_are_as_exact_as_pytorchs(device, record_finding, name, precision):
    if not has_hardware(precision, device):
        pytest.skip(f"this GPU has no {precision}")
    work = Workload(name, device)
    with without_dropout(work.model):
        exact = work.reference_gradient("fp32")
        allowed = relative_error(work.gradient(work.fixed_batch, precision), exact)
        found = relative_error(work.gradient(work.fixed_batch, precision, TRITON), exact)
    record_finding(f"gradient error {found:.1e}, and {allowed:.1e} without kernels")
    assert allowed < (5e-3 if precision == "fp32" else 0.3)
    assert found < 2 * allowed + 1e-3


@pytest.fixture
def _deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_deterministic")
@pytest.mark.parametrize("paths", [TRITON, frozenset()], ids=["Triton", "no Triton"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_graph_repeats_the_eager_passes_bits(device, name, paths):
    precision = "bf16" if has_hardware("bf16", device) else "fp16"
    work = Workload(name, device)
    gradient = []

    def run():
        gradient[:] = work.gradient(work.fixed_batch, precision, paths)

    torch.manual_seed(0)
    expected = work.gradient(work.fixed_batch, precision, paths)
    replay = Recorder(device).record(run)
    for _ in range(3):
        torch.manual_seed(0)
        replay()
        assert all(map(torch.equal, gradient, expected))


@pytest.mark.parametrize("mode", ["raw", "mol"])
def test_generation_by_graphs_equals_the_reference(cuda_rig, mode):
    model = WaveRnn(WaveRnnConfig(mode=mode), BANDS).to(cuda_rig.device).double().eval()
    reference = copy.deepcopy(model)
    reference.use_reference = True
    for frames in (3, 12, 2):  # the first and the last share a graph
        mels = torch.rand(frames, BANDS).to(model.fc3.weight)
        generate = partial(generation.generate, mels=mels, target=150, overlap=20)
        expected = generate(reference, generator=torch.Generator())
        torch.testing.assert_close(generate(model, generator=torch.Generator()), expected)
    assert generation._checks[model].is_on
