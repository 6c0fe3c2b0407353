"""What a model gives to be exported to ONNX."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from halfstep.models.transducer import Decoder
from halfstep.recipes.capabilities import Floats, LoadedModel
from halfstep.recipes.common.ctc import CtcRecogniser

CONTEXT_SECONDS = 2
"""What a window of a long recording also hears on each side."""

_WINNING_MARGIN = 1e-4


@dataclass(frozen=True, kw_only=True)
class Windows:
    """How a network with an output for each frame goes through a long input, in steps of that."""

    stride: int
    """From one output frame to the next. It divides the other two."""
    size: int
    context: int


@dataclass(frozen=True, kw_only=True)
class Network:
    """A module that maps one recording, without padding or a batch axis, to ``(frames, width)``.

    It is traced, so it must compute with sizes only as tensors, such as ``length_of`` gives.
    """

    module: nn.Module
    example: Tensor
    """An input: ``(samples,)`` or ``(frames, bands)``."""
    takes: Literal["samples", "features"]
    gives: Literal["features", "log_probs", "encoded", "embeddings"]
    windows: Windows | None
    """Without them, it gets the whole recording and gives one frame."""


@dataclass(frozen=True, kw_only=True)
class OnnxModel:
    """The networks that lead from a waveform to a model's output."""

    network: Network
    sample_rate: int
    features: Network | None = None
    """The one before it, unless it takes the waveform itself."""
    sherpa_loader: str | None = None
    """The method of sherpa-onnx's ``OfflineRecognizer`` that feeds ``network`` as training did."""
    sherpa_settings: Mapping[str, int] = field(default_factory=dict)
    """That method's arguments, beside the files."""
    why_not_sherpa: str | None = None
    """For a recogniser without such a method: the reason."""


class OnnxExporter(LoadedModel):
    """A recogniser or an embedder that ``export --format onnx`` takes. It is not public."""

    @abstractmethod
    def onnx_model(self) -> OnnxModel:
        """Give its networks, which share the model's weights."""


class TransducerExporter(OnnxExporter):
    """A transducer, whose ``onnx_model`` ends at the joiner's input."""

    @property
    @abstractmethod
    def decoder(self) -> Decoder:
        """The predictor and the joiner."""

    @abstractmethod
    def encode(self, samples: Floats) -> Tensor:
        """Give the joiner's ``(time, width)`` input for one window."""


def with_blank_for_unwritten(log_probs: Tensor, recogniser: CtcRecogniser) -> Tensor:
    """Let the blank win where a class that writes nothing would, such as ``<unk>``.

    Other decoders of ``(frames, classes)`` would write that class's name.
    """
    blank = recogniser.alphabet.blank
    texts = recogniser.class_texts
    unwritten = [number for number, text in enumerate(texts) if not text and number != blank]
    if not unwritten:
        return log_probs
    rival = log_probs[:, torch.tensor(unwritten)].amax(1, keepdim=True) + _WINNING_MARGIN
    is_blank = torch.arange(len(texts)) == blank
    return torch.where(is_blank, torch.maximum(log_probs, rival), log_probs)


def length_of(x: Tensor) -> Tensor:
    """Give the size of the first axis as a scalar that a trace does not take for a constant."""
    column = x if x.ndim == 1 else x[:, 0]
    return torch.ones_like(column, dtype=torch.long).sum()


def at_least(x: Tensor, length: int) -> Tensor:
    """Pad the first axis with zeros, if it is shorter than ``length``."""
    padded = torch.cat([x, torch.zeros(length, *(int(size) for size in x.shape[1:]))])
    return padded[: length_of(x).clamp(min=length)]


def steps_to(end: Tensor) -> Tensor:
    """Count from 0 up to a scalar, which is left out."""
    return torch.arange(end)  # type: ignore[call-overload, no-any-return]
