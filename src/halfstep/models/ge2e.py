"""The speaker encoder and its generalised end-to-end loss (Wan et al., 2018)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.recurrent import layer
from halfstep.ops.recurrent.steps import Steps
from halfstep.runtime.cuda.transfer import send
from halfstep.runtime.trees import widen

_SIMILARITY_RATE = 0.01


@dataclass(frozen=True)
class SpeakerEncoderConfig:
    """The defaults are SV2TTS's."""

    hidden: int = 256
    layers: int = 3
    embedding: int = 256
    window_frames: int = 160
    stacked_frames: int = 1
    """How many frames the LSTM takes at a step."""
    reads: Literal["power", "logs"] = "power"
    pools: Literal["last", "mean"] = "last"


def unit(x: Tensor) -> Tensor:
    normalised: Tensor = x / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) + 1e-5)
    return normalised


class SpeakerEncoder(nn.Module):
    def __init__(self, shape: SpeakerEncoderConfig, bands: int) -> None:
        super().__init__()
        self.shape, self.plain = shape, False
        self.similarity_weight = nn.Parameter(torch.tensor([10.0]))
        self.similarity_bias = nn.Parameter(torch.tensor([-5.0]))
        self.lstm = nn.LSTM(bands * shape.stacked_frames, shape.hidden, shape.layers)
        self.linear = nn.Linear(shape.hidden, shape.embedding)

    def forward(self, mels: Tensor, lengths: Sequence[int] | None = None) -> Tensor:
        """Logarithms of mel powers, ``(batch, frames, bands)``, to unit vectors."""
        shape, (batch, frames, _) = self.shape, mels.shape
        x = mels.exp() if shape.reads == "power" else (mels.clamp(min=-16) + 9) / 3
        x = x[:, : frames - frames % shape.stacked_frames]
        counts = [length // shape.stacked_frames for length in lengths or [frames] * batch]
        steps = Steps(counts, mels.device)
        x = steps.pack(x.reshape(batch, frames // shape.stacked_frames, -1))
        x = steps.pad(layer.run(self.lstm, x, steps, self.plain))
        ends = send(torch.tensor(counts), x.device)
        if shape.pools == "mean":
            return unit(widen(self.linear(x.sum(1) / ends[:, None])))
        return unit(widen(self.linear(x[torch.arange(batch, device=x.device), ends - 1]).relu()))

    def similarity(self, embeddings: Tensor, share: float = 1.0) -> Tensor:
        """``(speakers, utterances, width)`` against each centroid, which leaves its own out.

        The scale and the offset get ``share`` of their gradient, which is slowed as published.
        """
        with torch.autocast(embeddings.device.type, enabled=False):
            sums, count = embeddings.sum(1, keepdim=True), embeddings.shape[1]
            cosines = embeddings @ unit(sums[:, 0] / count).T
            own = (embeddings * unit((sums - embeddings) / (count - 1))).sum(2, keepdim=True)
            is_own = torch.eye(len(sums), dtype=torch.bool, device=sums.device)[:, None]
            weight, bias = (
                torch.lerp(p.detach(), p, _SIMILARITY_RATE * share)
                for p in (self.similarity_weight, self.similarity_bias)
            )
            return torch.where(is_own, own, cosines) * weight + bias

    def loss(self, embeddings: Tensor, speakers: Sequence[int], share: float = 1.0) -> Tensor:
        """Summed over the utterances. Two groups of one speaker are not each other's negatives."""
        scores, names = self.similarity(embeddings, share), torch.tensor(speakers)
        is_twin = (names[:, None] == names).fill_diagonal_(False)[:, None]
        scores = scores.masked_fill(send(is_twin, scores.device), -math.inf)
        return -F.log_softmax(scores, 2).diagonal(dim1=0, dim2=2).sum()
