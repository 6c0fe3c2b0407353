"""A Conformer over phones with its lexicon: the trained model of a ``conformer-mmi`` run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.corpus.records import Utterance
from halfstep.data.text import lexicon as lexicons
from halfstep.data.text.lexicon import SILENCE, Entries, Lexicon
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding.beam import Alphabet
from halfstep.engine.options import RunOptions
from halfstep.models.conformer import Conformer, ConformerConfig
from halfstep.ops.mmi import mmi_losses
from halfstep.recipes.common import corpora
from halfstep.recipes.common.ctc import CtcOutput, PhoneRecogniser, Spelling
from halfstep.recipes.conformer import onnx
from halfstep.recipes.conformer.backbone import WINDOW_SECONDS, Backbone
from halfstep.recipes.conformer.clips import unlabelled_clip
from halfstep.recipes.exporting.onnx.capability import OnnxExporter, OnnxModel
from halfstep.recipes.mmi.clips import Batch, Clip, Clips, collate, with_pronunciations
from halfstep.recipes.mmi.fixed_shapes import PaddedBatch
from halfstep.recipes.store import description

LEXICON = "lexicon.txt"
"""The run's own copy of its lexicon."""


@dataclass(frozen=True)
class Description:
    """All of the recogniser but its weights and its language model."""

    backbone: Backbone
    lexicon: Lexicon

    @classmethod
    def read(cls, folder: Path) -> "Description":
        """Read the description in a run or model folder."""

        def parse(fields: dict[str, Any]) -> Description:
            normaliser = Normaliser.from_json(fields.get("text"), fields["case"])
            lexicon = Lexicon(tuple(fields["phones"]), normaliser)
            if not fields["letters"]:
                path = folder / LEXICON
                lexicon = lexicon.with_entries(lexicons.read(path, normaliser), path)
            return cls(Backbone.from_json(fields), lexicon)

        return description.read(folder, parse)

    def files(self) -> dict[str, bytes]:
        """Give the description as entries of ``Recipe.files``."""
        files = description.file(
            **self.backbone.to_json(),
            phones=self.lexicon.phones,
            case=self.lexicon.normaliser.case,
            text=self.lexicon.normaliser.to_json(),
            letters=self.lexicon.entries is None,
        )
        if self.lexicon.entries:
            files[LEXICON] = _lexicon_text(self.lexicon.entries).encode()
        return files


def _lexicon_text(entries: Entries) -> str:
    lines = []
    for word, pronunciations in entries.items():
        lines += [f"{word}\t{' '.join(phones)}\n" for phones in pronunciations]
    return "".join(lines)


class MmiConformer(Conformer):
    """A Conformer that carries the denominator's phone bigram, so that checkpoints store it."""

    bigram: Tensor
    """``(classes, classes)`` log-probabilities, uniform until a run fills them in."""

    def __init__(self, config: ConformerConfig, classes: int) -> None:
        super().__init__(config, classes)
        self.register_buffer("bigram", torch.zeros(classes, classes).log_softmax(1))

    def forward_with_losses(self, batch: Batch | PaddedBatch, ctc_weight: float = 0.0) -> CtcOutput:
        """Give the log-probabilities, and each clip's MMI loss with ``ctc_weight`` of CTC's."""
        log_probs, lengths = self(batch.augmented, batch.lengths)
        losses = mmi_losses(log_probs, lengths, batch.graphs, self.bigram, ctc_weight)
        return CtcOutput(log_probs, lengths, losses)


class MmiRecogniser(PhoneRecogniser, OnnxExporter):
    """A Conformer over phones, whose words come from a beam search through its lexicon."""

    window_seconds = WINDOW_SECONDS
    # More than usual: the loss is a phone's, and validation's WER is from a narrow, untuned search.
    loss_weight = 100
    model: MmiConformer

    def __init__(self, model_description: Description) -> None:
        self.backbone = model_description.backbone
        self.lexicon = model_description.lexicon
        self.normaliser = self.lexicon.normaliser
        self.sample_rate = self.backbone.filterbank.sample_rate
        self.model = MmiConformer(self.backbone.config, self.lexicon.classes)

    @classmethod
    def create(cls, folder: Path, options: RunOptions) -> Self:
        """Make the model that the folder describes."""
        return cls(Description.read(folder))

    @property
    def alphabet(self) -> Alphabet:
        """A silence may stand between words, but need not."""
        return Alphabet(
            blank=0,
            gap=SILENCE,
            gap_ends_words=False,
            frame_seconds=self.backbone.frame_seconds,
            joins_words=self.normaliser.version > 1,
        )

    @property
    def phones(self) -> Sequence[str]:
        """The lexicon's phones, with silence and noise."""
        return self.lexicon.phones

    @property
    def lexicon_words(self) -> Sequence[str]:
        """The words that have a pronunciation."""
        return list(self.lexicon.entries or ())

    def use_lexicon(self, path: Path, encoding: str | None) -> None:
        """Replace the pronunciations by those in a file, as far as the model has their phones."""
        entries = lexicons.read(path, self.normaliser, encoding)
        self.lexicon = self.lexicon.with_entries(entries, path)

    def spell(self, word: str) -> Spelling:
        """Look a word up in the lexicon, unless it has punctuation."""
        written = self.normaliser(word)
        if self.normaliser.lower(written) != word:
            return Spelling(word, sequences=[])
        return Spelling(written, sequences=self.lexicon.pronunciations(written))

    def clips(self, utterances: Sequence[Utterance], options: RunOptions) -> Clips:
        """Make clips for scoring, and name the words that the lexicon lacks."""
        cache = corpora.cache(options)
        clips = Clips(utterances, self.normaliser, cache, self.backbone.filterbank)
        clips.pronounce(self.lexicon)
        clips.say_unknown_words("which count as errors")
        return clips

    def unlabelled_clip(self, samples: Floats) -> Clip:
        """Compute the features of audio at ``sample_rate``."""
        return with_pronunciations(unlabelled_clip(samples, self.backbone.filterbank), [])

    def onnx_model(self) -> OnnxModel:
        """Give the filterbank and the Conformer."""
        return onnx.onnx_model(self.model, self.backbone.filterbank)

    def run_model(self, clips: Sequence[Clip]) -> CtcOutput:
        """Give the clips' log-probabilities and MMI losses."""
        return self.model.forward_with_losses(self.to_device(collate(clips)))
