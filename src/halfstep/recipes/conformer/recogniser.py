"""A Conformer with its features and units: what a run folder stands for."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from halfstep.data.audio import Floats
from halfstep.data.corpus import Utterance
from halfstep.data.features import Filterbank
from halfstep.data.units import Units
from halfstep.decoding import ctc
from halfstep.decoding.words import Word, text_of
from halfstep.engine.options import Options
from halfstep.models.conformer import Conformer, ConformerShape
from halfstep.models.ctc import ctc_losses
from halfstep.recipes import corpora, description
from halfstep.recipes.conformer.clips import Clip, Clips, collate, normalised
from halfstep.recipes.recognition import Heard
from halfstep.runtime.console import say


@dataclass(frozen=True)
class Description:
    """All of a recogniser but its weights."""

    shape: ConformerShape
    filterbank: Filterbank
    units: Units

    def file(self) -> dict[str, bytes]:
        parts = {name: dataclasses.asdict(getattr(self, name)) for name in ("shape", "filterbank")}
        return description.file(**parts, units=self.units.to_json())

    @classmethod
    def read(cls, folder: Path) -> "Description":
        def parse(saved: dict[str, Any]) -> Description:
            shape, filterbank = ConformerShape(**saved["shape"]), Filterbank(**saved["filterbank"])
            return cls(shape, filterbank, Units.from_json(saved["units"]))

        return description.read(folder, parse)


class Recogniser:
    window_seconds = 20.0

    def __init__(self, described: Description) -> None:
        self.filterbank, self.units = described.filterbank, described.units
        self.sample_rate = self.filterbank.sample_rate
        self.model: Any = Conformer(described.shape, self.units.classes)

    def clips(self, utterances: Sequence[Utterance], options: Options) -> Clips:
        clips = Clips(utterances, self.units.case, corpora.cache(options), self.filterbank)
        clips.label(self.units)
        if missing := self.units.missing("".join(clips.texts[row] for row in clips.rows)):
            say(f"The model cannot spell {' '.join(sorted(missing))}; those count as errors.")
        return clips

    @torch.no_grad()
    def _decode(self, clips: Sequence[Clip]) -> tuple[list[list[Word]], list[float]]:
        """The most likely unit of each frame, as words, and the loss of each clip's own labels."""
        batch, step = collate(clips), 4 / self.filterbank.frames_per_second
        features = batch.features.to(self.model.head.weight.device)
        log_probs, frames = self.model(features, batch.lengths)
        paths = zip(log_probs.argmax(-1).tolist(), frames, strict=True)
        words = [ctc.words(path[:length], self.units.spellings, step) for path, length in paths]
        return words, ctc_losses(log_probs, frames, batch.labels, batch.label_lengths).tolist()

    def recognise(self, clips: Sequence[Clip]) -> list[Heard]:
        found = zip(*self._decode(clips), clips, strict=True)
        return [Heard(text_of(words), loss, len(clip.labels)) for words, loss, clip in found]

    def words(self, samples: Floats, timed: bool) -> list[Word]:
        features = self.filterbank(samples).astype(np.float16)  # as the cache stores them
        return self._decode([Clip("", normalised(features.astype(np.float32)), [], 0)])[0][0]
