"""The speaker encoder and its generalised end-to-end (GE2E) loss (Wan et al., 2018)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.recurrent import padded
from halfstep.ops.recurrent.layer import run_rnn
from halfstep.ops.recurrent.steps import PackedSteps
from halfstep.runtime.cuda.transfer import send
from halfstep.runtime.trees import widen

_SIMILARITY_GRADIENT_SCALE = 0.01
"""The similarity's weight and bias learn this much more slowly, as published."""

# Log-mel inputs are floored, and then brought to about zero mean and a variance of 1.
_LOG_MEL_FLOOR = -16
_LOG_MEL_OFFSET = 9
_LOG_MEL_SCALE = 3


@dataclass(frozen=True)
class SpeakerEncoderConfig:
    """The sizes of a speaker encoder. The defaults are SV2TTS's."""

    hidden: int = 256
    layers: int = 3
    embedding: int = 256
    window_frames: int = 160
    """The length of the windows that are embedded."""
    stacked_frames: int = 1
    """How many frames the LSTM takes at a step."""
    reads: Literal["power", "logs"] = "power"
    """Whether the LSTM reads mel powers or their logarithms."""
    pools: Literal["last", "mean"] = "last"
    """Whether the embedding comes from the last step's output or from the mean of all."""


def l2_normalise(x: Tensor) -> Tensor:
    """Scale the vectors along the last dimension to a length of 1."""
    normalised: Tensor = x / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) + 1e-5)
    return normalised


class SpeakerEncoder(nn.Module):
    """An LSTM and a linear layer, which embed an utterance's voice."""

    def __init__(self, config: SpeakerEncoderConfig, bands: int) -> None:
        super().__init__()
        self.config = config
        self.use_reference = False
        """Whether to run the reference implementation, which is PyTorch's LSTM."""
        self.similarity_weight = nn.Parameter(torch.tensor([10.0]))
        self.similarity_bias = nn.Parameter(torch.tensor([-5.0]))
        self.lstm = nn.LSTM(bands * config.stacked_frames, config.hidden, config.layers)
        self.linear = nn.Linear(config.hidden, config.embedding)

    def forward(
        self, mels: Tensor, lengths: Sequence[int] | None = None, fixed_shapes: bool = False
    ) -> Tensor:
        """Map log-mel powers, ``(batch, frames, bands)``, to normalised ``(batch, embedding)``.

        With ``fixed_shapes``, the pass is for a CUDA graph, and takes no ``lengths``.
        """
        batch, frames, _ = mels.shape
        x = self.scaled(mels)
        stacked = self.config.stacked_frames
        time = frames // stacked
        x = x[:, : time * stacked].reshape(batch, time, -1)
        if fixed_shapes:
            assert lengths is None
            pooled = self._pool_whole_rows(x)
        else:
            pooled = self._pool(x, [length // stacked for length in lengths or [frames] * batch])
        embeddings = self.linear(pooled)
        return l2_normalise(widen(embeddings.relu() if self.config.pools == "last" else embeddings))

    def scaled(self, mels: Tensor) -> Tensor:
        """Turn log-mel powers into what the LSTM reads."""
        if self.config.reads == "power":
            return mels.exp()
        return (mels.clamp(min=_LOG_MEL_FLOOR) + _LOG_MEL_OFFSET) / _LOG_MEL_SCALE

    def _pool(self, x: Tensor, step_counts: Sequence[int]) -> Tensor:
        """Run the LSTM on ``(batch, time, inputs)``, and pool its outputs: ``(batch, hidden)``."""
        steps = PackedSteps(step_counts, x.device)
        outputs = steps.pad(run_rnn(self.lstm, steps.pack(x), steps, self.use_reference))
        ends = send(torch.tensor(step_counts), x.device)
        if self.config.pools == "mean":
            return outputs.sum(1) / ends[:, None]
        return outputs[torch.arange(len(x), device=x.device), ends - 1]

    def _pool_whole_rows(self, x: Tensor) -> Tensor:
        """Do the same for rows without padding, with nothing from the host."""
        outputs = padded.run_rnn(self.lstm, x.transpose(0, 1))
        return outputs.mean(0) if self.config.pools == "mean" else outputs[-1]

    def similarity(self, embeddings: Tensor, share: float = 1.0) -> Tensor:
        """Score each of ``embeddings (speakers, utterances, width)`` against each centroid.

        The result is ``(speakers, utterances, speakers)``. An utterance is left out of its own
        speaker's centroid. The similarity's weight and bias get only ``share`` of their gradient,
        for a loss that is computed several times in a step.
        """
        speakers, utterances, _ = embeddings.shape
        with torch.autocast(embeddings.device.type, enabled=False):
            sums = embeddings.sum(1, keepdim=True)
            centroids = l2_normalise(sums[:, 0] / utterances)
            cosines = embeddings @ centroids.T
            own_centroids = l2_normalise((sums - embeddings) / (utterances - 1))
            own_cosines = (embeddings * own_centroids).sum(2, keepdim=True)
            is_own = torch.eye(speakers, dtype=torch.bool, device=embeddings.device)[:, None]
            weight = _scale_gradient(self.similarity_weight, _SIMILARITY_GRADIENT_SCALE * share)
            bias = _scale_gradient(self.similarity_bias, _SIMILARITY_GRADIENT_SCALE * share)
            return torch.where(is_own, own_cosines, cosines) * weight + bias

    def loss(
        self, embeddings: Tensor, speakers: Tensor | Sequence[int], share: float = 1.0
    ) -> Tensor:
        """Sum the softmax loss over ``embeddings (groups, utterances, width)``.

        ``speakers`` has each group's speaker. Two groups of one are not each other's negatives.
        """
        scores = self.similarity(embeddings, share)
        speaker_ids = torch.as_tensor(speakers)
        is_same_speaker = (speaker_ids[:, None] == speaker_ids).fill_diagonal_(False)[:, None]
        scores = scores.masked_fill(send(is_same_speaker, scores.device), -math.inf)
        return -F.log_softmax(scores, 2).diagonal(dim1=0, dim2=2).sum()


def _scale_gradient(parameter: Tensor, scale: float) -> Tensor:
    """Return the same value, through which ``scale`` times the gradient flows."""
    return torch.lerp(parameter.detach(), parameter, scale)
