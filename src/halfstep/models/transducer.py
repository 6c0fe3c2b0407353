"""A Conformer transducer with a stateless predictor (Ghodsi et al., 2020) and a CTC head.

It emits at most one label a frame, in training as in decoding. So a search is one pass over the
frames, and runtimes that decode in that way, as sherpa-onnx does, lose no label.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.conformer import Conformer, ConformerConfig
from halfstep.ops.dropout import Dropout
from halfstep.ops.lengths import Lengths
from halfstep.ops.packing import Packing
from halfstep.ops.transducer import Joiner, rnnt_losses

BLANK = 0
"""It also fills the predictor's context before the first label."""

_ONSET_DEVIATION = 2.0
_ONSET_ECHO = 8.0
"""How strongly the joiner's first weights for a class follow that class's onset embedding."""


@dataclass(frozen=True)
class TransducerConfig:
    """The sizes of the predictor and the joiner."""

    width: int = 512
    """Of the labels' embeddings, and of the sum that the joiner takes."""
    context: int = 2
    """How many of the last labels the predictor sees."""
    context_dropout: float = 0.0
    """The share of the predictor's outputs that are zeroed whole in training.

    The joiner must then go by the audio alone. On little text it would otherwise trust the
    predictor too far.
    """


class Onsets(nn.Module):
    """Embeds the class that begins at each frame, by the CTC head's probabilities.

    CTC lets a class last for several frames, but the joiner must emit it on just one. Without
    this cue it learns to emit whatever differs from the last label, and so drops repeated words.
    """

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(_ONSET_DEVIATION * torch.randn(classes, width))

    def forward(self, probabilities: Tensor) -> Tensor:
        """Map ``(..., time, classes)`` to ``(..., time, width)``. The blank is for no onset."""
        labels = probabilities[..., BLANK + 1 :]
        previous = F.pad(labels, (0, 0, 1, 0))[..., :-1, :]
        onsets = labels * (1 - previous)
        no_onset = 1 - onsets.sum(-1, keepdim=True)
        return torch.cat([no_onset, onsets], dim=-1) @ self.weight


class VectorDropout(nn.Dropout):
    """Zeroes whole vectors of ``(..., width)``, without scaling the others up."""

    def forward(self, input: Tensor) -> Tensor:
        """Zero each vector with probability ``p`` in training."""
        if not self.training or not self.p:
            return input
        draws = torch.rand(*input.shape[:-1], 1, device=input.device)
        return input.masked_fill(draws < self.p, 0)


class Predictor(nn.Module):
    """A linear layer on the embeddings of the last few labels."""

    fixed_dropout = ("context_dropout",)

    def __init__(self, config: TransducerConfig, classes: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(classes, config.width)
        self.dropout = Dropout(dropout)
        self.out = nn.Linear(config.context * config.width, config.width)
        self.context_dropout = VectorDropout(config.context_dropout)

    def forward(self, contexts: Tensor) -> Tensor:
        """Map ``(..., context)`` labels, the oldest first, to ``(..., width)``."""
        embedded = self.dropout(self.embedding(contexts)).flatten(-2)
        output: Tensor = self.context_dropout(self.out(embedded))
        return output


class Decoder(nn.Module):
    """The predictor and the joiner: all that scores labels, given the encoder's frames."""

    def __init__(self, config: TransducerConfig, classes: int, dropout: float) -> None:
        super().__init__()
        self.context = config.context
        self.predictor = Predictor(config, classes, dropout)
        self.head = nn.Linear(config.width, classes)

    @property
    def joiner(self) -> Joiner:
        """Turns a frame and a prediction into logits."""
        return Joiner(self.head.weight, self.head.bias, "relu")

    def forward(self, encoded: Tensor, frames: Lengths, labels: Tensor, counts: Lengths) -> Tensor:
        """Give each row's loss of ``(batch, units)`` labels for ``(batch, time, width)``."""
        contexts = F.pad(labels, (self.context, 0), value=BLANK).unfold(1, self.context, 1)
        predicted = self.predictor(contexts)
        return rnnt_losses(
            encoded, predicted, self.joiner, frames, labels, counts, blank=BLANK, monotonic=True
        )


class TransducerOutput(NamedTuple):
    """What the model makes of a batch and its labels."""

    encoded: Tensor
    """``(batch, time, width)``, as the joiner takes it."""
    ctc_log_probs: Tensor
    """``(batch, time, classes)``"""
    lengths: Any
    """How many frames of each row are real: a list, or the tensor of a ``Packing``."""
    log_likelihoods: Tensor
    """``(batch,)``, by the transducer. Labels that have no path get minus infinity.

    As a loss that would be plus infinity, which in a model's output is taken for an overflow.
    """


class ConformerTransducer(Conformer):
    """A Conformer, with its CTC head and under its names, whose frames also go to a ``Decoder``."""

    def __init__(self, config: ConformerConfig, transducer: TransducerConfig, classes: int) -> None:
        super().__init__(config, classes)
        self.projection = nn.Linear(config.width, transducer.width)
        self.onsets = Onsets(classes, transducer.width)
        self.decoder = Decoder(transducer, classes, config.dropout)
        with torch.no_grad():  # so that the transducer starts by following the CTC head
            self.decoder.head.weight += self.onsets.weight.sign() * (_ONSET_ECHO / transducer.width)

    @property
    def heads(self) -> list[nn.Linear]:
        """The layers that have an output for each class."""
        return [self.head, self.decoder.head]

    def forward(  # type: ignore[override]
        self, features: Tensor, lengths: list[int] | Packing, labels: Tensor, counts: Lengths
    ) -> TransducerOutput:
        """Encode ``(batch, time, bands)``, and score ``counts`` labels of ``(batch, units)``."""
        packing, frames = self.packing_of(lengths, features.device)
        states = self.encode(features, packing)
        log_probs = self.head(states).log_softmax(-1)
        onsets = self.onsets(packing.pad(log_probs.detach().exp()))
        encoded = packing.pad(self.projection(states)) + onsets
        return TransducerOutput(
            encoded=encoded,
            ctc_log_probs=packing.pad(log_probs),
            lengths=frames,
            log_likelihoods=-self.decoder(encoded, frames, labels, counts),
        )
