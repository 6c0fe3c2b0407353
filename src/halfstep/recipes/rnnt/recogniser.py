"""A Conformer transducer with its features and units: the model of a ``conformer-rnnt`` run."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from halfstep.data.audio import Floats
from halfstep.data.batching.padding import pad_and_stack
from halfstep.decoding.beam import Hypothesis, Weights, ctc_likelihoods
from halfstep.decoding.words import NBestEntry, Word, text_of
from halfstep.engine.options import RunOptions
from halfstep.models.transducer import (
    BLANK,
    ConformerTransducer,
    Decoder,
    TransducerConfig,
    TransducerOutput,
)
from halfstep.ops.ctc import ctc_losses
from halfstep.precision import inference
from halfstep.recipes.common.ctc import ClipSearch, CtcOutput, TransducerRecogniser, transcript_of
from halfstep.recipes.common.recognition import Transcript
from halfstep.recipes.conformer import onnx
from halfstep.recipes.conformer import recogniser as conformer
from halfstep.recipes.conformer.clips import Batch, Clip, collate
from halfstep.recipes.exporting.onnx.capability import OnnxModel, TransducerExporter
from halfstep.recipes.rnnt.search import Token, beam_search, greedy_search, timed_words

_CTC_SHARE = 0.3
"""The CTC head's part in the score of a beam's hypothesis. The rest is the transducer's."""
_SCORED_AT_ONCE = 16
_IMPOSSIBLE = -1e4
"""The log-likelihood of labels that have no path. It is finite, so that scores stay in order."""


@dataclass(frozen=True)
class Description(conformer.Description):
    """All of the recogniser but its weights."""

    transducer: TransducerConfig

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Read the fields of ``model.json``."""
        shared = conformer.Description.from_json(fields)
        return cls(**vars(shared), transducer=TransducerConfig(**fields["transducer"]))

    def to_json(self) -> dict[str, Any]:
        """Give the fields of ``model.json``."""
        return super().to_json() | {"transducer": dataclasses.asdict(self.transducer)}

    def make_model(self) -> ConformerTransducer:
        """Make the model, with initial weights."""
        return ConformerTransducer(self.backbone.config, self.transducer, self.units.classes)


class _Frames(NamedTuple):
    """The model's output for one clip, without padding."""

    encoded: Tensor
    """``(time, width)``, on the model's device."""
    ctc_log_probs: Floats
    """``(time, classes)``"""


class _JoinerInput(nn.Module):
    """Computes the model's ``encoded`` from the ``(time, width)`` states of one recording."""

    def __init__(self, model: ConformerTransducer) -> None:
        super().__init__()
        self.model = model

    def forward(self, states: Tensor) -> Tensor:
        onsets = self.model.onsets(self.model.head(states).softmax(1))
        encoded: Tensor = self.model.projection(states) + onsets
        return encoded


class RnntRecogniser(conformer.ConformerRecogniser, TransducerRecogniser, TransducerExporter):
    """A Conformer transducer over characters or subwords. Its CTC head aligns and checks texts."""

    model: ConformerTransducer

    @classmethod
    def create(cls, folder: Path, options: RunOptions) -> Self:
        """Make the model that the folder describes."""
        return cls(Description.read(folder))

    @property
    def decoder(self) -> Decoder:
        """The predictor and the joiner."""
        return self.model.decoder

    def onnx_model(self) -> OnnxModel:
        """Give the filterbank, and the Conformer up to the joiner's input."""
        return onnx.encoder_model(self.model, self.backbone.filterbank, _JoinerInput(self.model))

    def encode(self, samples: Floats) -> Tensor:
        """Give the joiner's ``(time, width)`` input for one window."""
        _, output = self._run([self.unlabelled_clip(samples)])
        return _by_clip(output)[0].encoded

    def run_model(self, clips: Sequence[Clip]) -> CtcOutput:
        """Give the log-probabilities and the losses of the CTC head."""
        batch, output = self._run(clips)
        log_probs = output.ctc_log_probs
        losses = ctc_losses(log_probs, output.lengths, batch.labels, batch.label_lengths)
        return CtcOutput(log_probs, output.lengths, losses)

    def recognise(self, clips: Sequence[Clip]) -> list[Transcript]:
        """Transcribe a batch of clips, and give the transducer's loss of each one's own labels."""
        _, output = self._run(clips)
        losses = (-output.log_likelihoods).tolist()
        rows = zip(self._decode_batch(output), losses, clips, strict=True)
        return [transcript_of(guesses, loss, len(clip.labels)) for guesses, loss, clip in rows]

    def n_best(self, samples: Floats) -> list[NBestEntry]:
        """Give the hypotheses for one window, best first."""
        _, output = self._run([self.unlabelled_clip(samples)])
        return self._decode_batch(output)[0]

    def searches(self, clips: Sequence[Clip]) -> list[ClipSearch]:
        """Run the model on a batch of clips, and give each one's search with the language model."""
        _, output = self._run(clips)
        return [partial(self._search_with_lm, frames) for frames in _by_clip(output)]

    @torch.no_grad()
    def _run(self, clips: Sequence[Clip]) -> tuple[Batch, TransducerOutput]:
        batch = self.to_device(collate(clips))
        return batch, self.model(batch.features, batch.lengths, batch.labels, batch.label_lengths)

    @torch.no_grad()
    def _decode_batch(self, output: TransducerOutput) -> list[list[NBestEntry]]:
        """Give at least one hypothesis for each clip, best first."""
        if self.search:
            searches = (partial(self._search_with_lm, frames) for frames in _by_clip(output))
            return [self.entries_of(search(self.search_weights)) for search in searches]
        if self.beam:
            return [self._beam_search(frames, self.beam) for frames in _by_clip(output)]
        paths = greedy_search(self.decoder, output.encoded, output.lengths)
        rows = zip(paths, output.ctc_log_probs.argmax(2).tolist(), output.lengths, strict=True)
        return [
            [NBestEntry(self._words_of(path, ctc_path[:length]), score=0.0)]
            for path, ctc_path, length in rows
        ]

    def _beam_search(self, frames: _Frames, beam: int) -> list[NBestEntry]:
        """Search with the transducer, and rank what it finds together with the CTC head."""
        paths = beam_search(self.decoder, frames.encoded, beam)
        sequences = [[token.label for token in path] for path in paths]
        ctc_scores = ctc_likelihoods(frames.ctc_log_probs, sequences, BLANK)
        scores = self._joint_scores(frames, sequences, ctc_scores)
        ctc_path = frames.ctc_log_probs.argmax(1).tolist()
        by_text: dict[str, NBestEntry] = {}  # several sequences of units may spell one text
        for score, path in sorted(zip(scores, paths, strict=True), key=lambda pair: -pair[0]):
            words = self._words_of(path, ctc_path)
            by_text.setdefault(text_of(words), NBestEntry(words, score))
        return list(by_text.values())

    @torch.no_grad()
    def _search_with_lm(self, frames: _Frames, weights: Weights) -> list[Hypothesis]:
        """Search with the CTC head and the language model, and have the transducer score too."""
        assert self.search is not None
        found = self.search(frames.ctc_log_probs, weights)[: self.beam]
        if not found:
            return []
        sequences = [self.units.encode(text_of(hypothesis.words)) for hypothesis in found]
        scores = self._joint_scores(frames, sequences, [each.acoustic for each in found])
        rescored = [replace(each, acoustic=new) for each, new in zip(found, scores, strict=True)]
        return sorted(rescored, key=lambda hypothesis: -hypothesis.total(weights))

    def _joint_scores(
        self, frames: _Frames, sequences: Sequence[list[int]], ctc_scores: Sequence[float]
    ) -> list[float]:
        """Mix each sequence's CTC log-likelihood with the transducer's, over all alignments."""
        losses = []
        for first in range(0, len(sequences), _SCORED_AT_ONCE):
            some = sequences[first : first + _SCORED_AT_ONCE]
            encoded = frames.encoded.expand(len(some), -1, -1)
            labels = pad_and_stack(some, torch.long).to(encoded.device)
            counts = [len(sequence) for sequence in some]
            lengths = [len(frames.encoded)] * len(some)
            losses += self.decoder(encoded, lengths, labels, counts).tolist()
        return [
            (1 - _CTC_SHARE) * max(_IMPOSSIBLE, -loss) + _CTC_SHARE * max(_IMPOSSIBLE, ctc)
            for loss, ctc in zip(losses, ctc_scores, strict=True)
        ]

    def _words_of(self, path: Sequence[Token], ctc_path: Sequence[int]) -> tuple[Word, ...]:
        return tuple(timed_words(path, ctc_path, self.class_texts, self.backbone.frame_seconds))


def _by_clip(output: TransducerOutput) -> list[_Frames]:
    log_probs = inference.checked(output.ctc_log_probs.float()).cpu().numpy()
    rows = zip(output.encoded, log_probs, output.lengths, strict=True)
    return [_Frames(encoded[:length], ctc[:length]) for encoded, ctc, length in rows]
