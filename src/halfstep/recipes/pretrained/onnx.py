"""A CTC model for one recording, with what its feature extractor does, to be traced."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.data.features.filterbank import ENERGY_FLOOR, Filterbank
from halfstep.recipes.common.ctc import CtcRecogniser
from halfstep.recipes.common.hugging_face import HfExtractor, HfModel
from halfstep.recipes.exporting.onnx.capability import (
    CONTEXT_SECONDS,
    Network,
    OnnxModel,
    Windows,
    at_least,
    length_of,
    with_blank_for_unwritten,
)
from halfstep.recipes.exporting.onnx.spectra import LogMels
from halfstep.recipes.pretrained.kind import SHORTEST_SECONDS, Kind
from halfstep.recipes.wav2vec2 import onnx as waveform_onnx
from halfstep.recipes.wav2vec2.clips import InputFormat
from halfstep.runtime.errors import UsageError

# The constants of transformers' feature extractors.
_PARAKEET_ENERGY_OFFSET = 2**-24
_PARAKEET_DEVIATION_OFFSET = 1e-5
_SEAMLESS_VARIANCE_OFFSET = 1e-7
_SEAMLESS_FULL_SCALE = 2**15
_SEAMLESS_FRAMES = Filterbank(window_samples=400, hop_samples=160, preemphasis=0.97)


def onnx_model(recogniser: CtcRecogniser, hf_model: HfModel, kind: Kind) -> OnnxModel:
    """Give the network from a waveform to log-probabilities, if its features are known."""
    extractor = kind.extractor
    extractor_name = type(extractor).__name__
    if extractor_name == "Wav2Vec2FeatureExtractor" and hasattr(hf_model.config, "conv_kernel"):
        input_format = InputFormat.of(hf_model.config, extractor)
        return waveform_onnx.onnx_model(recogniser, hf_model, input_format)
    if extractor_name not in _FEATURES:
        raise UsageError(
            f"The features of this {hf_model.config.model_type} model have no ONNX graph, as "
            "those of wav2vec2, MMS, w2v-BERT and Parakeet do. Give --format transformers."
        )

    stride = kind.frame_samples
    frames_a_second = kind.sample_rate / stride
    shortest = round(SHORTEST_SECONDS * kind.sample_rate)
    network = Network(
        module=_Network(recogniser, hf_model, _FEATURES[extractor_name](extractor), shortest),
        example=torch.zeros(kind.sample_rate),
        takes="samples",
        gives="log_probs",
        windows=Windows(
            stride=stride,
            size=stride * round(recogniser.window_seconds * frames_a_second),
            context=stride * round(CONTEXT_SECONDS * frames_a_second),
        ),
    )
    return OnnxModel(
        network=network,
        sample_rate=kind.sample_rate,
        why_not_sherpa="it normalises every waveform, and this graph takes raw ones",
    )


class _Network(nn.Module):
    """Maps ``(samples,)`` to ``(frames, classes)``. Without padding, the model needs no mask."""

    def __init__(
        self, recogniser: CtcRecogniser, hf_model: HfModel, features: nn.Module, shortest: int
    ) -> None:
        super().__init__()
        self.recogniser = recogniser
        self.hf_model = hf_model
        self.features = features
        self.shortest = shortest

    def forward(self, samples: Tensor) -> Tensor:
        features = self.features(at_least(samples, self.shortest))
        log_probs = self.hf_model(features[None]).logits[0].log_softmax(1)
        return with_blank_for_unwritten(log_probs, self.recogniser)


class _ParakeetFeatures(nn.Module):
    """Computes the frames that ``ParakeetFeatureExtractor`` does not mask."""

    def __init__(self, extractor: HfExtractor) -> None:
        super().__init__()
        self.edge = extractor.n_fft // 2
        self.preemphasis = extractor.preemphasis or 0.0
        margin = extractor.n_fft - extractor.win_length
        window = np.pad(np.hanning(extractor.win_length), (margin // 2, margin - margin // 2))
        filters = extractor.mel_filters.numpy().T
        smallest = float(np.finfo(np.float32).tiny)
        self.log_mels = LogMels(np.diag(window), filters, extractor.hop_length, smallest)

    def forward(self, samples: Tensor) -> Tensor:
        samples = samples - self.preemphasis * F.pad(samples[:-1], (1, 0))
        energies = self.log_mels(F.pad(samples, (self.edge, self.edge)))[:-1].exp()
        centred, variance = _centred((energies + _PARAKEET_ENERGY_OFFSET).log())
        return centred / (variance.sqrt() + _PARAKEET_DEVIATION_OFFSET)


class _SeamlessFeatures(nn.Module):
    """Computes the frames that ``SeamlessM4TFeatureExtractor`` gives w2v-BERT and does not mask."""

    def __init__(self, extractor: HfExtractor) -> None:
        super().__init__()
        self.stride = extractor.stride
        self.width = extractor.stride * extractor.num_mel_bins
        impulses = _SEAMLESS_FRAMES.windowed(np.eye(_SEAMLESS_FRAMES.window_samples, dtype="f"))
        filters = extractor.mel_filters.astype(np.float32)
        hop = _SEAMLESS_FRAMES.hop_samples
        self.log_mels = LogMels(impulses, filters, hop, float(ENERGY_FLOOR))

    def forward(self, samples: Tensor) -> Tensor:
        centred, variance = _centred(self.log_mels(samples * _SEAMLESS_FULL_SCALE))
        features = centred / (variance + _SEAMLESS_VARIANCE_OFFSET).sqrt()
        stacked_frames = length_of(features) // self.stride * self.stride
        return features[:stacked_frames].reshape(-1, self.width)


def _centred(features: Tensor) -> tuple[Tensor, Tensor]:
    """Give ``(frames, bands)`` without each band's mean, and each band's unbiased variance."""
    centred = features - features.mean(0)
    return centred, centred.square().sum(0) / (length_of(features) - 1)


_FEATURES = {
    "ParakeetFeatureExtractor": _ParakeetFeatures,
    "SeamlessM4TFeatureExtractor": _SeamlessFeatures,
}
