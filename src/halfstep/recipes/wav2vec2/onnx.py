"""A wav2vec2 model for one recording, with its normalisation, to be traced."""

import torch
from torch import Tensor, nn

from halfstep.data.features.waveform import VARIANCE_EPSILON
from halfstep.recipes.common.ctc import CtcRecogniser
from halfstep.recipes.common.hugging_face import HfModel
from halfstep.recipes.exporting.onnx.capability import (
    CONTEXT_SECONDS,
    Network,
    OnnxModel,
    Windows,
    at_least,
    with_blank_for_unwritten,
)
from halfstep.recipes.wav2vec2.clips import InputFormat

_SHERPAS_SAMPLE_RATE = 16000


def onnx_model(
    recogniser: CtcRecogniser, hf_model: HfModel, input_format: InputFormat
) -> OnnxModel:
    """Give the network from a waveform to log-probabilities."""
    stride = input_format.hop * input_format.adapter_reduction
    windows = Windows(
        stride=stride,
        size=stride * round(recogniser.window_seconds / input_format.frame_seconds),
        context=stride * round(CONTEXT_SECONDS / input_format.frame_seconds),
    )
    network = Network(
        module=_PlainCtcModel(recogniser, hf_model, input_format),
        example=torch.zeros(input_format.sample_rate),
        takes="samples",
        gives="log_probs",
        windows=windows,
    )
    why_not = None
    if not input_format.normalises:
        why_not = "it normalises every waveform, and the model was trained on raw ones"
    elif input_format.sample_rate != _SHERPAS_SAMPLE_RATE:
        why_not = f"it gives a model of waveforms {_SHERPAS_SAMPLE_RATE} samples a second"
    return OnnxModel(
        network=network,
        sample_rate=input_format.sample_rate,
        sherpa_loader=None if why_not else "from_omnilingual_asr_ctc",
        why_not_sherpa=why_not,
    )


class _PlainCtcModel(nn.Module):
    """Prepares ``(samples,)`` as ``InputFormat`` does, and runs the transformers model."""

    def __init__(
        self, recogniser: CtcRecogniser, hf_model: HfModel, input_format: InputFormat
    ) -> None:
        super().__init__()
        self.recogniser = recogniser
        self.hf_model = hf_model
        self.input_format = input_format

    def forward(self, samples: Tensor) -> Tensor:
        if self.input_format.normalises:
            samples = samples - samples.mean()
            samples = samples / (samples.square().mean() + float(VARIANCE_EPSILON)).sqrt()
        samples = at_least(samples, self.input_format.receptive_field)
        log_probs = self.hf_model(samples[None]).logits[0].log_softmax(1)
        return with_blank_for_unwritten(log_probs, self.recogniser)
