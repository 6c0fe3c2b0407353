"""WaveRNN's examples: a few frames of mels, with the labels of their samples."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.audio.source import Source
from halfstep.data.batching.order import Integers
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.records import Utterance
from halfstep.data.features import waveform
from halfstep.data.features.cache import FeatureCache
from halfstep.data.features.mel_settings import MelSettings
from halfstep.engine.options import RunOptions
from halfstep.models.wavernn import outputs
from halfstep.models.wavernn.model import MARGIN, WaveRnnConfig
from halfstep.recipes.common import corpora, forced_mels
from halfstep.recipes.common.mels import require_same_settings
from halfstep.recipes.wavernn.description import Description

_MAX_CROPS = 2_000_000
_ORIGINAL_SPEED = 0


@dataclass(frozen=True)
class Target:
    """A feature extractor that gives the samples, at the level and emphasis of their mels.

    Its ``repr`` is a key of the feature cache.
    """

    mels: MelSettings
    bands: ClassVar[int] = 1
    stored_as: ClassVar[type] = np.int16

    @property
    def sample_rate(self) -> int:
        """The sample rate that it takes audio at."""
        return self.mels.sample_rate

    @property
    def frames_per_second(self) -> float:
        """The sample rate again, since each sample is a frame to the cache."""
        return self.mels.sample_rate

    def __call__(self, samples: Floats) -> Floats:
        return waveform.Waveform()(np.clip(self.mels.prepared(samples), -1, 1))


@dataclass(frozen=True, kw_only=True)
class Crop:
    """One training example."""

    id: str
    mels: Floats
    """``(frames + 2 * MARGIN, bands)``, on the model's scale."""
    samples: Floats
    """``(frames * hop + 1,)``. The first is only an input, and the last only a target."""


@dataclass(frozen=True)
class Batch:
    """Crops of one length. Saved bad batches name this class, its module and its fields."""

    mels: Tensor
    """``(batch, frames + 2 * MARGIN, bands)``"""
    labels: Tensor
    """``(batch, frames * hop + 1)`` quantised samples."""
    ids: list[str]


def collate(crops: Sequence[Crop], config: WaveRnnConfig) -> Batch:
    """Make a batch, with the samples quantised as the model's output layer needs."""
    samples = torch.from_numpy(np.stack([crop.samples for crop in crops]))
    return Batch(
        mels=torch.from_numpy(np.stack([crop.mels for crop in crops])),
        labels=outputs.quantise(samples.double(), config.label_bits, config.is_companded),
        ids=[crop.id for crop in crops],
    )


class Clips(Recordings):
    """Whole utterances, with their mels in ``features`` and their samples in ``waveforms``.

    The mels come from ``mel_files`` where that has the utterance, and otherwise from its audio.
    """

    def __init__(
        self,
        utterances: Sequence[Utterance],
        cache: FeatureCache,
        description: Description,
        mel_files: forced_mels.MelFiles,
    ) -> None:
        self.description = description
        audio_sources = [utterance.audio for utterance in utterances]
        self.waveforms = cache.features(audio_sources, Target(description.mels))
        mel_sources = []
        for utterance in utterances:
            mel_file = mel_files.get((utterance.id, utterance.audio))
            mel_sources.append(Source(mel_file) if mel_file else utterance.audio)
        mels = cache.features(mel_sources, description.mels)
        mels = dataclasses.replace(mels, problems=mels.problems | self.waveforms.problems)
        super().__init__(utterances, mels, None)
        self._leave_out_mismatched()

    def _leave_out_mismatched(self) -> None:
        """Leave out the utterances whose mels are not as long as their audio."""
        sample_counts = self.waveforms.frames[:, _ORIGINAL_SPEED]
        expected_frames = 1 + sample_counts // self.description.mels.hop
        causes = {}
        for row in self.rows:
            frames = self.frames(row)
            expected = expected_frames[row]
            if abs(frames - expected) > 1:
                causes[row] = f"its mel has {frames} frames, but its audio gives {expected}"
        self.leave_out(causes)

    def crop(self, row: int, first_frame: int, frames: int) -> Crop:
        """Cut out some frames. Beyond the clip's ends are zeros, as they are in generation."""
        start = first_frame - MARGIN
        end = first_frame + frames + MARGIN
        mels = self.features.get(row, _ORIGINAL_SPEED, slice(max(start, 0), end))
        mels = self.description.to_model_scale(mels)
        zeros_before = max(-start, 0)
        zeros_after = end - start - zeros_before - len(mels)
        mels = np.pad(mels, ((zeros_before, zeros_after), (0, 0)))

        hop = self.description.mels.hop
        first_sample = first_frame * hop
        sample_count = frames * hop + 1
        span = slice(first_sample, first_sample + sample_count)
        samples = waveform.samples_of(self.waveforms.get(row, _ORIGINAL_SPEED, span))
        samples = np.pad(samples, (0, sample_count - len(samples)))
        return Crop(id=self.utterances[row].id, mels=mels, samples=samples)


def load_clips(
    utterances: Sequence[Utterance], description: Description, options: RunOptions
) -> Clips:
    """Prepare utterances, with the teacher-forced mels of any exported folder among the data."""
    sources = (*options.data, *options.valid)
    for folder, settings in forced_mels.settings_in(sources).items():
        require_same_settings(
            description.mels,
            settings,
            names=f"The vocoder and {folder}",
            remedy="Train a new vocoder on them, without flags that change the settings.",
        )
    mel_files = forced_mels.files_in(sources, options.encoding)
    return Clips(utterances, corpora.cache(options), description, mel_files)


class Crops:
    """A data set with as many crops of each clip as cover it once, or fewer in a large corpus.

    Each is from a random place in its clip, unless they are ``evenly_spaced``.
    """

    def __init__(self, clips: Clips, frames: int, evenly_spaced: bool = False) -> None:
        self._clips = clips
        self._frames = frames
        self._evenly_spaced = evenly_spaced
        clip_lengths = [clips.frames(row) for row in clips.rows]
        self._stride = max(frames, sum(clip_lengths) // _MAX_CROPS)
        crop_counts = [max(length // self._stride, 1) for length in clip_lengths]
        # The index of each clip's first crop, and at the end the number of all crops.
        self._offsets = np.cumsum([0, *crop_counts])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def origins(self) -> tuple[Recordings, Integers]:
        """Give the clips, and the row of each crop."""
        return self._clips, np.repeat(self._clips.row_array, np.diff(self._offsets))

    def __getitem__(self, index: int) -> Crop:
        clip_index = int(np.searchsorted(self._offsets, index, "right")) - 1
        row = self._clips.rows[clip_index]
        if self._evenly_spaced:
            first_frame = int(index - self._offsets[clip_index]) * self._stride
        else:
            first_frame = np.random.randint(max(self._clips.frames(row) - self._frames, 1))
        return self._clips.crop(row, first_frame, self._frames)
