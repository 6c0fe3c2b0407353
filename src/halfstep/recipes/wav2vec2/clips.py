"""Utterances as wav2vec2 takes them: normalised waveforms, masks and labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.batching.padding import stacked
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.utterance import Utterance
from halfstep.data.features import waveform
from halfstep.data.features.cache import FeatureCache
from halfstep.decoding.ctc import frames_needed
from halfstep.models.wav2vec2.front_end import span
from halfstep.recipes.wav2vec2.vocabulary import Vocabulary

MAX_SECONDS = 60.0
"""Attention's cost grows with its square."""

_TIME_MASKS = 0.05, 10
_CHANNEL_MASKS = 0.1, 32
"""The share that is hidden, and the length of one mask."""


@dataclass(frozen=True)
class Input:
    """What a checkpoint expects of its audio."""

    sample_rate: int
    normalises: bool
    field: int
    hop: int
    """The samples that one frame sees, and those from one frame to the next."""
    width: int
    reduction: int
    """How many of those frames an adapter turns into one."""

    @classmethod
    def of(cls, config: Any, extractor: Any) -> "Input":
        field, hop = span(config.conv_kernel, config.conv_stride)
        has_adapter = getattr(config, "add_adapter", False)
        reduction = config.adapter_stride**config.num_adapter_layers if has_adapter else 1
        rate, normalises = extractor.sampling_rate, extractor.do_normalize
        return cls(rate, normalises, field, hop, config.hidden_size, reduction)

    def frames(self, samples: int) -> int:
        return (max(samples, self.field) - self.field) // self.hop + 1

    def samples_for(self, frames: int) -> int:
        return self.field + (frames - 1) * self.reduction * self.hop

    def prepared(self, samples: Floats) -> Floats:
        if self.normalises and len(samples):
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + np.float32(1e-7))
        return np.pad(samples, (0, max(self.field - len(samples), 0)))


@dataclass(frozen=True)
class Clip:
    id: str
    samples: Floats
    labels: Sequence[int]
    seconds: float
    masks: tuple[NDArray[np.bool_], ...] = ()


@dataclass(frozen=True)
class Batch:
    waves: Tensor
    """``(batch, samples)``"""
    lengths: list[int]
    masks: dict[str, Tensor]
    labels: Tensor
    label_lengths: list[int]
    ids: list[str]
    seconds: list[float]


def collate(clips: Sequence[Clip]) -> Batch:
    masks = zip(
        ("time", "channels"), zip(*(clip.masks for clip in clips), strict=True), strict=False
    )
    return Batch(
        stacked([clip.samples for clip in clips]),
        [len(clip.samples) for clip in clips],
        {name: stacked(rows) for name, rows in masks},
        stacked([clip.labels for clip in clips], torch.long),
        [len(clip.labels) for clip in clips],
        [clip.id for clip in clips],
        [clip.seconds for clip in clips],
    )


def _mask(length: int, share: float, size: int) -> NDArray[np.bool_]:
    hidden = np.zeros(length, bool)
    count = int(share * length / size + np.random.random()) if length > 2 * size else 0
    for start in np.random.randint(max(length - size, 1), size=count):
        hidden[start : start + size] = True
    return hidden


class Clips(Recordings):
    def __init__(
        self, utterances: Sequence[Utterance], cache: FeatureCache, form: Input, units: Vocabulary
    ) -> None:
        features = cache.features(
            [u.audio for u in utterances], waveform.Waveform(form.sample_rate)
        )
        super().__init__(utterances, features, [units.normalise(u.text) for u in utterances])
        self.form, self.vocabulary, self.augments = form, units, False

    def unsuitable(self) -> dict[int, str]:
        causes = {}
        for row in self.rows:
            needed = frames_needed(self.texts[row])
            if self.seconds_of(row) > MAX_SECONDS:
                causes[row] = f"it lasts over wav2vec2's limit of {MAX_SECONDS:g} s; split it"
            elif self.frames(row) < self.form.samples_for(needed):
                frames = -(-self.form.frames(self.frames(row)) // self.form.reduction)
                causes[row] = (
                    f"its text needs {needed} frames, but {self.seconds_of(row):.2f} s of audio "
                    f"give {frames * (self.frames(row) >= self.form.field)}"
                )
        return causes

    def __getitem__(self, index: int) -> Clip:
        row, form, masks = self.rows[index], self.form, tuple[Any, ...]()
        samples = waveform.samples_of(self.features.get(row))
        labels = self.vocabulary.encode(self.texts[row])
        if self.augments:
            samples = waveform.augmented(samples, form.samples_for(frames_needed(labels)))
            masks = (
                _mask(form.frames(len(samples)), *_TIME_MASKS),
                _mask(form.width, *_CHANNEL_MASKS),
            )
        seconds = len(samples) / form.sample_rate
        return Clip(self.utterances[row].id, form.prepared(samples), labels, seconds, masks)
