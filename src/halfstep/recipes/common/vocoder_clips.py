"""What vocoders train on: recordings with their mels, and crops of both."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from halfstep.data.audio import Floats
from halfstep.data.audio.source import Source
from halfstep.data.batching.loader import Examples
from halfstep.data.batching.order import Integers
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.records import Utterance
from halfstep.data.features import waveform
from halfstep.data.features.mel_settings import PUBLISHED, MelSettings
from halfstep.engine.options import RunOptions
from halfstep.recipes.common import corpora, forced_mels, mels
from halfstep.recipes.common.options import MelOptions

CropT = TypeVar("CropT")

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


def choose_settings(options: MelOptions, default: str) -> MelSettings:
    """Give a new vocoder's mel settings: the flags', or exported mels', or the named default."""
    exported = list(forced_mels.settings_in(options.data).values())
    return mels.choose(options, exported[0] if exported else PUBLISHED[default])


class VocoderClips(Recordings, Generic[CropT]):
    """Whole utterances, with their mels in ``features`` and their samples in ``waveforms``.

    Those of an exported folder among the data have its teacher-forced mels.
    """

    def __init__(
        self, utterances: Sequence[Utterance], settings: MelSettings, options: RunOptions
    ) -> None:
        self.settings = settings
        mel_files = _exported_mels(settings, options)
        cache = corpora.cache(options)
        audio_sources = [utterance.audio for utterance in utterances]
        self.waveforms = cache.features(audio_sources, Target(settings))
        mel_sources = []
        for utterance in utterances:
            mel_file = mel_files.get((utterance.id, utterance.audio))
            mel_sources.append(Source(mel_file) if mel_file else utterance.audio)
        features = cache.features(mel_sources, settings)
        problems = features.problems | self.waveforms.problems
        super().__init__(utterances, dataclasses.replace(features, problems=problems), None)
        self._leave_out_mismatched()

    def _leave_out_mismatched(self) -> None:
        """Leave out the utterances whose mels are not as long as their audio."""
        sample_counts = self.waveforms.frames[:, _ORIGINAL_SPEED]
        expected_frames = 1 + sample_counts // self.settings.hop
        causes = {}
        for row in self.rows:
            frames = self.frames(row)
            expected = expected_frames[row]
            if abs(frames - expected) > 1:
                causes[row] = f"its mel has {frames} frames, but its audio gives {expected}"
        self.leave_out(causes)

    def crop(self, row: int, first_frame: int, frames: int) -> CropT:
        """Make the training example for some frames of a clip."""
        raise NotImplementedError

    def mels_between(self, row: int, start: int, end: int) -> Floats:
        """Give the ``(frames, bands)`` that the clip has of this span."""
        return self.features.get(row, _ORIGINAL_SPEED, slice(max(start, 0), end))

    def samples_between(self, row: int, start: int, end: int) -> Floats:
        """Give ``(end - start,)`` samples, which are zeros beyond the clip's ends."""
        span = slice(max(start, 0), end)
        samples = waveform.samples_of(self.waveforms.get(row, _ORIGINAL_SPEED, span))
        before = max(-start, 0)
        return np.pad(samples, (before, end - start - before - len(samples)))

    def recording(self, row: int) -> Floats:
        """Give a clip's samples at the level of its mels, to be listened to."""
        return self.settings.without_emphasis(waveform.samples_of(self.waveforms.get(row)))


def _exported_mels(settings: MelSettings, options: RunOptions) -> forced_mels.MelFiles:
    sources = (*options.data, *options.valid)
    for folder, exported in forced_mels.settings_in(sources).items():
        mels.require_same_settings(
            settings,
            exported,
            names=f"The vocoder and {folder}",
            remedy="Train a new vocoder on them, without flags that change the settings.",
        )
    return forced_mels.files_in(sources, options.encoding)


class Crops(Generic[CropT]):
    """A data set with as many crops of each clip as cover it once, or fewer in a large corpus.

    Each is from a random place in its clip, unless they are ``evenly_spaced``.
    """

    examples_name = "crops"

    def __init__(
        self, clips: VocoderClips[CropT], frames: int, evenly_spaced: bool = False
    ) -> None:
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

    def examples(self, collate: Callable[[Sequence[CropT]], Any]) -> Examples:
        """Give the crops as a recipe's data."""
        seconds = np.full(len(self), self._frames / self._clips.settings.frames_per_second)
        return Examples(self, seconds, collate, self._clips.identity)

    def origins(self) -> tuple[Recordings, Integers]:
        """Give the clips, and the row of each crop."""
        return self._clips, np.repeat(self._clips.row_array, np.diff(self._offsets))

    def __getitem__(self, index: int) -> CropT:
        clip_index = int(np.searchsorted(self._offsets, index, "right")) - 1
        row = self._clips.rows[clip_index]
        if self._evenly_spaced:
            first_frame = int(index - self._offsets[clip_index]) * self._stride
        else:
            first_frame = np.random.randint(max(self._clips.frames(row) - self._frames, 1))
        return self._clips.crop(row, first_frame, self._frames)
