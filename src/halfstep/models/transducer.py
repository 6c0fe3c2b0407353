"""A Conformer transducer with a stateless predictor (Ghodsi et al., 2020) and a CTC head.

It emits at most one label a frame, in training as in decoding. So a search is one pass over the
frames, and runtimes that decode in that way, as sherpa-onnx does, lose no label.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.conformer import Conformer, ConformerConfig
from halfstep.ops.dropout import Dropout
from halfstep.ops.lengths import Lengths
from halfstep.ops.packing import Packing
from halfstep.ops.transducer import Joiner, rnnt_losses

BLANK = 0
"""It also fills the predictor's context before the first label."""


@dataclass(frozen=True)
class TransducerConfig:
    """The sizes of the predictor and the joiner."""

    width: int = 512
    """Of the labels' embeddings, and of the sum that the joiner takes."""
    context: int = 2
    """How many of the last labels the predictor sees."""


class Predictor(nn.Module):
    """A linear layer on the embeddings of the last few labels."""

    def __init__(self, config: TransducerConfig, classes: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(classes, config.width)
        self.dropout = Dropout(dropout)
        self.out = nn.Linear(config.context * config.width, config.width)

    def forward(self, contexts: Tensor) -> Tensor:
        """Map ``(..., context)`` labels, the oldest first, to ``(..., width)``."""
        output: Tensor = self.out(self.dropout(self.embedding(contexts)).flatten(-2))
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
    losses: Tensor
    """``(batch,)``: the transducer's loss."""


class ConformerTransducer(Conformer):
    """A Conformer, with its CTC head and under its names, whose frames also go to a ``Decoder``."""

    def __init__(self, config: ConformerConfig, transducer: TransducerConfig, classes: int) -> None:
        super().__init__(config, classes)
        self.projection = nn.Linear(config.width, transducer.width)
        self.decoder = Decoder(transducer, classes, config.dropout)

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
        encoded = packing.pad(self.projection(states))
        return TransducerOutput(
            encoded=encoded,
            ctc_log_probs=packing.pad(self.head(states).log_softmax(-1)),
            lengths=frames,
            losses=self.decoder(encoded, frames, labels, counts),
        )
