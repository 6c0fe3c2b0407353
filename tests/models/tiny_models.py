"""Tiny models with random weights, and ways to compare their fast code with the reference."""

import copy
from dataclasses import replace
from typing import NamedTuple

import torch

from halfstep.models.tacotron.tacotron1 import Tacotron
from halfstep.models.tacotron.tacotron2 import Tacotron2, Tacotron2Config
from halfstep.models.wavernn.model import WaveRnn, WaveRnnConfig
from halfstep.precision.agreement import without_dropout
from halfstep.recipes.tacotron.presets import PRESETS as TACOTRON_PRESETS
from halfstep.recipes.tacotron2.presets import PRESETS as TACOTRON2_PRESETS

_SYMBOLS = 12
_BANDS = 10
_SPEAKER_WIDTH = 5

_TACOTRON2 = TACOTRON2_PRESETS["tiny"].config
_TACOTRON = TACOTRON_PRESETS["tiny"].config
SYNTHESIZER_CONFIGS = {
    "tacotron2": _TACOTRON2,
    "nvidia": replace(_TACOTRON2, r=1, masked=False),
    "tacotron": _TACOTRON,
    "fatchord": replace(_TACOTRON, masked=False, has_stop=False),
    "first fatchord": replace(_TACOTRON, masked=False, has_stop=False, filters=0),
    "cloning": replace(_TACOTRON, speaker=_SPEAKER_WIDTH),
    "sv2tts": replace(_TACOTRON, speaker=_SPEAKER_WIDTH, masked=False),
}


class SynthesizerInputs(NamedTuple):
    """The arguments of a synthesizer's forward pass."""

    text: torch.Tensor
    text_lengths: list[int]
    mels: torch.Tensor
    lengths: list[int]
    speakers: torch.Tensor | None


def perturb(model):
    """Add noise to all parameters, so that none is 0 or 1 and hides a mistake."""
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)


def synthesizer(name, dtype=torch.float32, lengths=(23, 40, 7), symbols=(9, 6, 11)):
    """Make one of ``SYNTHESIZER_CONFIGS``, and a batch with these numbers of frames and symbols."""
    config = SYNTHESIZER_CONFIGS[name]
    model_class = Tacotron2 if isinstance(config, Tacotron2Config) else Tacotron
    model = model_class(config, _SYMBOLS, _BANDS).to(dtype)
    model.set_r(min(model.r, 3))
    perturb(model)
    speakers = None
    if getattr(config, "speaker", 0):
        speakers = torch.randn(len(lengths), _SPEAKER_WIDTH, dtype=dtype)
    text = torch.randint(1, _SYMBOLS, (len(symbols), max(symbols)))
    mels = torch.randn(len(lengths), max(lengths), _BANDS, dtype=dtype)
    return model, SynthesizerInputs(text, list(symbols), mels, list(lengths), speakers)


def vocoder(mode):
    """Make a WaveRNN in float64, for 7 bands and a hop of 12."""
    config = WaveRnnConfig(
        factors=(2, 3, 2), mode=mode, bits=5, rnn=10, dense=12, channels=8, blocks=1, aux=8
    )
    model = WaveRnn(config, bands=7).double()
    perturb(model)
    return model


def one_pass(model, loss, inputs):
    """Give the loss, its count, the gradients and the buffers after a pass on a copy."""
    model = copy.deepcopy(model)
    with without_dropout(model):
        total, count = loss(model, inputs)
    total.backward()
    return {
        "total": total.detach(),
        "count": int(count),
        "gradients": {name: parameter.grad for name, parameter in model.named_parameters()},
        "buffers": dict(model.named_buffers()),
    }


class Results(NamedTuple):
    """What a forward and a backward pass give."""

    outputs: list[torch.Tensor]
    gradients: list[torch.Tensor]


def outputs_and_gradients(model, compute, use_reference):
    """Run ``compute`` forwards and backwards, always with the same dropout."""
    model.use_reference = use_reference
    model.zero_grad()
    torch.manual_seed(1)
    outputs = compute()
    # Each element gets its own weight, so that a gradient in the wrong place shows.
    total = sum((x * torch.linspace(-1, 2, x.numel()).view(x.shape)).sum() for x in outputs)
    total.backward()
    return Results(outputs, [parameter.grad for parameter in model.parameters()])


def fast_and_reference(model, compute):
    """Return the ``Results`` of the fast code, and those of the reference implementation."""
    return outputs_and_gradients(model, compute, False), outputs_and_gradients(model, compute, True)
