"""A Conformer with its features and units: what a run folder stands for."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.corpus.utterance import Utterance
from halfstep.data.features.filterbank import Filterbank
from halfstep.data.text.units import Units, normalise
from halfstep.decoding.beam import Alphabet
from halfstep.engine.options import RunOptions
from halfstep.models.conformer import Conformer, ConformerConfig
from halfstep.ops.ctc import ctc_losses
from halfstep.recipes.common import corpora
from halfstep.recipes.common.ctc import CtcRecogniser
from halfstep.recipes.conformer.clips import Clip, Clips, collate, normalised
from halfstep.recipes.store import description
from halfstep.runtime.system.console import say


@dataclass(frozen=True)
class Description:
    """All of a recogniser but its weights."""

    shape: ConformerConfig
    filterbank: Filterbank
    units: Units

    def file(self) -> dict[str, bytes]:
        parts = {name: dataclasses.asdict(getattr(self, name)) for name in ("shape", "filterbank")}
        return description.file(**parts, units=self.units.to_json())

    @classmethod
    def read(cls, folder: Path) -> "Description":
        def parse(saved: dict[str, Any]) -> Description:
            shape, filterbank = ConformerConfig(**saved["shape"]), Filterbank(**saved["filterbank"])
            return cls(shape, filterbank, Units.from_json(saved["units"]))

        return description.read(folder, parse)


def unlabelled(samples: Floats, filterbank: Filterbank) -> Clip:
    features = filterbank(samples).astype(np.float16)  # as the cache stores them
    return Clip("", normalised(features.astype(np.float32)), [], 0)


class ConformerRecogniser(CtcRecogniser):
    window_seconds = 20.0

    def __init__(self, described: Description) -> None:
        self.filterbank, self.units = described.filterbank, described.units
        self.sample_rate = self.filterbank.sample_rate
        self.model = Conformer(described.shape, self.units.classes)

    @classmethod
    def create(cls, folder: Path, options: RunOptions) -> Self:
        """Make the model that the folder describes."""
        return cls(Description.read(folder))

    @property
    def alphabet(self) -> Alphabet:
        """Sentencepiece units carry their own spaces."""
        gap = None if self.units.model else self.spellings.index(" ")
        return Alphabet(0, gap, gap is not None, 4 / self.filterbank.frames_per_second)

    @property
    def spellings(self) -> list[str]:
        return self.units.spellings

    def spelled(self, word: str) -> tuple[str, list[list[int]]]:
        written = normalise(word, self.units.case)
        if written.lower() != word or self.units.missing(written):
            return word, []
        return written, [self.units.encode(written)]

    def clips(self, utterances: Sequence[Utterance], options: RunOptions) -> Clips:
        clips = Clips(utterances, self.units.case, corpora.cache(options), self.filterbank)
        clips.label(self.units)
        if missing := self.units.missing("".join(clips.texts[row] for row in clips.rows)):
            say(f"The model cannot spell {' '.join(sorted(missing))}; those count as errors.")
        return clips

    def clip(self, samples: Floats) -> Clip:
        return unlabelled(samples, self.filterbank)

    def scored(self, clips: Sequence[Clip]) -> tuple[Tensor, list[int], Tensor]:
        batch = self.on_device(collate(clips))
        log_probs, frames = self.model(batch.features, batch.lengths)
        return log_probs, frames, ctc_losses(log_probs, frames, batch.labels, batch.label_lengths)
