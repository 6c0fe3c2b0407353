"""A Conformer with its features and units: the trained model of a ``conformer`` run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from halfstep.data.audio import Floats
from halfstep.data.corpus.records import Utterance
from halfstep.data.text import scripts
from halfstep.data.text.normaliser import Normaliser
from halfstep.data.text.units import Units
from halfstep.decoding.beam import Alphabet
from halfstep.engine.options import RunOptions
from halfstep.models.conformer import Conformer
from halfstep.ops.ctc import ctc_losses
from halfstep.recipes.common import corpora
from halfstep.recipes.common.ctc import CtcOutput, CtcRecogniser, Spelling
from halfstep.recipes.common.recognition import warn_of_unwritable
from halfstep.recipes.conformer import onnx
from halfstep.recipes.conformer.backbone import WINDOW_SECONDS, Backbone
from halfstep.recipes.conformer.clips import Clip, Clips, collate, unlabelled_clip
from halfstep.recipes.exporting.onnx.capability import OnnxExporter, OnnxModel
from halfstep.recipes.store import description


@dataclass(frozen=True)
class Description:
    """All of the recogniser but its weights."""

    backbone: Backbone
    units: Units
    normaliser: Normaliser
    has_open_vocabulary: bool = field(default=False, kw_only=True)
    """Whether it is trained with the settings for one."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the description in a run or model folder."""
        return description.read(folder, cls.from_json)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Read the fields of ``model.json``."""
        units = Units.from_json(fields["units"])
        normaliser = Normaliser.from_json(fields.get("text"), units.case)
        is_open = fields.get("open_vocabulary", False)
        return cls(Backbone.from_json(fields), units, normaliser, has_open_vocabulary=is_open)

    def to_json(self) -> dict[str, Any]:
        """Give the fields of ``model.json``."""
        fields = {
            **self.backbone.to_json(),
            "units": self.units.to_json(),
            "text": self.normaliser.to_json(),
        }
        if self.has_open_vocabulary:
            fields["open_vocabulary"] = True
        return fields

    def files(self) -> dict[str, bytes]:
        """Give the description as entries of ``Recipe.files``."""
        return description.file(**self.to_json())

    def make_model(self) -> Conformer:
        """Make the model, with initial weights."""
        return Conformer(self.backbone.config, self.units.classes)


class ConformerRecogniser(CtcRecogniser, OnnxExporter):
    """A Conformer with a CTC head over characters or subwords."""

    window_seconds = WINDOW_SECONDS
    model: Conformer

    def __init__(self, model_description: Description) -> None:
        self.description = model_description
        self.backbone = model_description.backbone
        self.units = model_description.units
        self.normaliser = model_description.normaliser
        self.sample_rate = self.backbone.filterbank.sample_rate
        self.model = model_description.make_model()

    @classmethod
    def create(cls, folder: Path, options: RunOptions) -> Self:
        """Make the model that the folder describes."""
        return cls(Description.read(folder))

    @property
    def alphabet(self) -> Alphabet:
        """Characters have a class for the space. Subwords carry their own spaces."""
        space = None if self.units.model else self.class_texts.index(" ")
        return self.text_alphabet(blank=0, space=space, frame_seconds=self.backbone.frame_seconds)

    @property
    def class_texts(self) -> list[str]:
        """What each unit writes."""
        return self.units.spellings

    def spell(self, word: str) -> Spelling:
        """Spell a word in units, unless it has punctuation or a character that they lack."""
        written = self.normaliser(word)
        if self.normaliser.lower(written) != word or self.units.missing(written):
            return Spelling(word, sequences=[])
        sequences = [self.units.encode(written)]
        if self.units.model and scripts.has_unspaced(written):  # it need not follow a space
            sequences.append(self.units.encode_letters(written))
        return Spelling(written, sequences)

    def clips(self, utterances: Sequence[Utterance], options: RunOptions) -> Clips:
        """Make clips for scoring, and name the characters that the model cannot write."""
        clips = Clips(utterances, self.normaliser, corpora.cache(options), self.backbone.filterbank)
        clips.label(self.units.encode)
        warn_of_unwritable(self.units.missing("".join(clips.texts_in_use)))
        return clips

    def unlabelled_clip(self, samples: Floats) -> Clip:
        """Compute the features of audio at ``sample_rate``."""
        return unlabelled_clip(samples, self.backbone.filterbank)

    def onnx_model(self) -> OnnxModel:
        """Give the filterbank and the Conformer."""
        return onnx.onnx_model(self.model, self.backbone.filterbank)

    def run_model(self, clips: Sequence[Clip]) -> CtcOutput:
        """Give the clips' log-probabilities and CTC losses."""
        batch = self.to_device(collate(clips))
        log_probs, lengths = self.model(batch.features, batch.lengths)
        losses = ctc_losses(log_probs, lengths, batch.labels, batch.label_lengths)
        return CtcOutput(log_probs, lengths, losses)
