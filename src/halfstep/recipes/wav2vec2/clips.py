"""Utterances as wav2vec2 takes them: normalised waveforms, masks and labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.batching.padding import pad_and_stack
from halfstep.data.batching.shaped_plan import DrawnLengths, Integers
from halfstep.data.batching.unusable import Unusable
from halfstep.data.corpus.index.features import features_of
from halfstep.data.corpus.records import Utterance
from halfstep.data.features import batch_waveform, waveform
from halfstep.data.features.batch_waveform import Perturbation
from halfstep.data.features.cache import FeatureCache
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding.ctc import frames_needed
from halfstep.models.wav2vec2.front_end import receptive_field_and_hop
from halfstep.recipes.common import normalising
from halfstep.recipes.common.hugging_face import HfConfig, HfExtractor
from halfstep.recipes.common.waveform_clips import WaveformClips
from halfstep.recipes.wav2vec2.vocabulary import Vocabulary

MAX_SECONDS = 60.0
"""The longest clip that the model takes at once. Attention's cost grows with its square."""


class _Masking(NamedTuple):
    """SpecAugment along one axis of the feature encoder's output."""

    share: float
    """About how much of the axis is masked."""
    span_length: int

    def draw(self, length: int) -> NDArray[np.bool_]:
        """Draw a ``(length,)`` mask. An axis of two spans or less is left whole."""
        span_count = 0
        if length > 2 * self.span_length:
            # Rounded at random, so that the mean is right.
            span_count = int(self.share * length / self.span_length + np.random.random())
        mask = np.zeros(length, bool)
        for start in np.random.randint(max(length - self.span_length, 1), size=span_count):
            mask[start : start + self.span_length] = True
        return mask


_TIME_MASKING = _Masking(share=0.05, span_length=10)
_CHANNEL_MASKING = _Masking(share=0.1, span_length=32)


@dataclass(frozen=True, kw_only=True)
class InputFormat:
    """What a checkpoint expects of its audio, and how many frames it makes of it."""

    sample_rate: int
    normalises: bool
    """Whether each waveform gets zero mean and unit variance."""
    receptive_field: int
    """The samples that one frame of the feature encoder sees."""
    hop: int
    """The samples from one of those frames to the next."""
    channels: int
    adapter_reduction: int
    """How many of those frames an adapter turns into one output frame."""

    @classmethod
    def of(cls, config: HfConfig, extractor: HfExtractor) -> Self:
        """Read the format from a model's config and its feature extractor."""
        receptive_field, hop = receptive_field_and_hop(config.conv_kernel, config.conv_stride)
        adapter_reduction = 1
        if getattr(config, "add_adapter", False):
            adapter_reduction = config.adapter_stride**config.num_adapter_layers
        return cls(
            sample_rate=extractor.sampling_rate,
            normalises=extractor.do_normalize,
            receptive_field=receptive_field,
            hop=hop,
            channels=config.hidden_size,
            adapter_reduction=adapter_reduction,
        )

    @property
    def frame_seconds(self) -> float:
        """The time from one output frame to the next."""
        return self.hop * self.adapter_reduction / self.sample_rate

    def encoder_frames(self, samples: int) -> int:
        """Count the feature encoder's frames. Audio that is too short is padded to give one."""
        return max(samples - self.receptive_field, 0) // self.hop + 1

    def output_frames(self, samples: int) -> int:
        """Count the frames that reach the CTC head, without any padding."""
        if samples < self.receptive_field:
            return 0
        return math.ceil(self.encoder_frames(samples) / self.adapter_reduction)

    def samples_for(self, output_frames: int) -> int:
        """Give the fewest samples that make this many output frames."""
        return self.receptive_field + (output_frames - 1) * self.adapter_reduction * self.hop

    def prepare(self, samples: Floats) -> Floats:
        """Normalise a waveform if the model expects that, and pad it to at least one frame."""
        if self.normalises and len(samples):
            deviation = np.sqrt(samples.var() + waveform.VARIANCE_EPSILON)
            samples = (samples - samples.mean()) / deviation
        padding = max(self.receptive_field - len(samples), 0)
        return np.pad(samples, (0, padding))


@dataclass(frozen=True)
class Clip:
    """One utterance."""

    id: str
    samples: Floats
    labels: Sequence[int]
    seconds: float
    masks: Mapping[str, NDArray[np.bool_]] = field(default_factory=dict)
    """With augmentation, what is masked in ``time`` and in ``channels``, in that order."""
    perturbation: Perturbation | None = None
    """Augmentation that is left to the device. ``samples`` is then not normalised either."""

    @property
    def length(self) -> int:
        """The number of samples after augmentation."""
        return self.perturbation.length if self.perturbation else len(self.samples)


@dataclass(frozen=True)
class Batch:
    """Padded clips."""

    waves: Tensor
    """``(batch, samples)``"""
    lengths: list[int]
    """In samples, after any ``perturbations``."""
    masks: dict[str, Tensor]
    """With augmentation, ``time (batch, frames)`` and ``channels (batch, channels)``."""
    labels: Tensor
    """``(batch, characters)``"""
    label_lengths: list[int]
    ids: list[str]
    seconds: list[float]
    perturbations: Tensor | None = None
    """Augmentation that ``waves`` has yet to get, as ``batch_waveform.collate`` gives it."""

    @property
    def samples(self) -> int:
        """The length of the waveforms after the perturbations."""
        return max(self.lengths)

    @property
    def label_count(self) -> int:
        """The number of real labels."""
        return sum(self.label_lengths)


def collate(clips: Sequence[Clip]) -> Batch:
    """Pad clips into a batch."""
    return Batch(
        waves=pad_and_stack([clip.samples for clip in clips]),
        lengths=[clip.length for clip in clips],
        masks={
            axis: pad_and_stack([clip.masks[axis] for clip in clips]) for axis in clips[0].masks
        },
        labels=pad_and_stack([clip.labels for clip in clips], torch.long),
        label_lengths=[len(clip.labels) for clip in clips],
        ids=[clip.id for clip in clips],
        seconds=[clip.seconds for clip in clips],
        perturbations=batch_waveform.collate([clip.perturbation for clip in clips]),
    )


class Clips(WaveformClips):
    """wav2vec2's data set."""

    def __init__(
        self,
        utterances: Sequence[Utterance],
        cache: FeatureCache,
        input_format: InputFormat,
        vocabulary: Vocabulary,
        normaliser: Normaliser,
    ) -> None:
        waveforms = features_of(utterances, cache, waveform.Waveform(input_format.sample_rate))
        texts = normalising.normalised_texts(
            utterances, normaliser, vocabulary.normalise, vocabulary.rules
        )
        super().__init__(utterances, waveforms, texts)
        self.input_format = input_format
        self.vocabulary = vocabulary
        self.augments_on_device = False
        """Only draw the changes of speed and the noise, for the loss function to apply."""

    def leave_out_untrainable(self) -> None:
        """Leave out the rows that are too long, or too short for their text."""
        settings = (self.input_format, self.vocabulary.rules)
        self.leave_out_by(self._untrainable, "untrainable", settings)

    def _untrainable(self) -> dict[int, str]:
        causes = self.rows_over(MAX_SECONDS, "wav2vec2")
        if self.trusts_durations:  # each text is then held against its audio when that is read
            return causes
        for row, text in zip(self.rows, self.in_use(self.texts), strict=True):
            needed = frames_needed(self.vocabulary.split(text))
            if self.frames(row) < self.input_format.samples_for(needed):
                causes.setdefault(row, self._shortage(needed, self.frames(row)))
        return causes

    def _shortage(self, needed: int, sample_count: int) -> str:
        seconds = sample_count / self.input_format.sample_rate
        given = self.input_format.output_frames(sample_count)
        return f"its text needs {needed} frames, but {seconds:.2f} s of audio give {given}"

    @property
    def spelling(self) -> Sequence[str]:
        """Texts that have every token of those in use: as few as will do."""
        return [self.characters] if self.vocabulary.units == "characters" else self.texts_in_use

    def draw_lengths(self, rng: np.random.Generator) -> DrawnLengths:
        """Draw each clip's speed, for an epoch's plan."""
        input_format = self.input_format
        speeds = self.draw_speeds(rng, max_samples=np.inf)
        after_first_frame = np.maximum(speeds.samples - input_format.receptive_field, 0)
        return DrawnLengths(
            frames=after_first_frame // input_format.hop + 1,
            frames_per_second=input_format.sample_rate / input_format.hop,
            choices=speeds.indices,
        )

    @cached_property
    def min_samples(self) -> Integers | int:
        """The fewest samples that give each clip's labels enough frames."""

        def compute() -> Integers:
            needed = [frames_needed(self.vocabulary.encode(text)) for text in self.texts_in_use]
            return np.array([self.input_format.samples_for(frames) for frames in needed])

        if self.trusts_durations:  # a speed that leaves too few is refused as the clip is made
            return 0
        return self.remembered("min-samples", (self.input_format, self.vocabulary), compute)

    def example(self, index: int, choice: int | None) -> Clip:
        """Make a clip, at the speed that ``draw_lengths`` chose, if it did."""
        row = self.rows[index]
        samples = waveform.samples_of(self.features.get(row))
        labels = self.vocabulary.encode(self.texts[row])
        needed = frames_needed(labels)
        min_samples = self.input_format.samples_for(needed)
        if self.checks_on_read and len(samples) < min_samples:
            raise Unusable(self.utterances[row].id, self._shortage(needed, len(samples)))
        perturbation = None
        if self.augments:
            if self.augments_on_device:
                perturbation = batch_waveform.draw(len(samples), min_samples, np.inf, choice)
            else:
                samples = waveform.augmented(samples, min_samples, speed_index=choice)
        length = perturbation.length if perturbation else len(samples)

        masks = {}
        if self.augments:
            masks["time"] = _TIME_MASKING.draw(self.input_format.encoder_frames(length))
            masks["channels"] = _CHANNEL_MASKING.draw(self.input_format.channels)
        return Clip(
            id=self.utterances[row].id,
            samples=samples if perturbation else self.input_format.prepare(samples),
            labels=labels,
            seconds=length / self.input_format.sample_rate,
            masks=masks,
            perturbation=perturbation,
        )
