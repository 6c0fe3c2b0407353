"""The data set of any kind of model: waveforms and labels."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from halfstep.data.audio import Floats
from halfstep.data.batching.shaped_plan import DrawnLengths, Integers
from halfstep.data.batching.unusable import Unusable
from halfstep.data.corpus.index.features import features_of
from halfstep.data.corpus.records import Utterance
from halfstep.data.features import waveform
from halfstep.data.features.cache import FeatureCache
from halfstep.data.text.normaliser import Normaliser
from halfstep.recipes.common import normalising
from halfstep.recipes.common.waveform_clips import WaveformClips
from halfstep.recipes.pretrained.batches import Clip
from halfstep.recipes.pretrained.kind import SHORTEST_SECONDS, Kind


def long_enough(samples: Floats, sample_rate: int) -> Floats:
    """Pad audio that is too short for a feature extractor."""
    return np.pad(samples, (0, max(round(SHORTEST_SECONDS * sample_rate) - len(samples), 0)))


class Clips(WaveformClips):
    """Waveforms, with their texts as the model's tokenizer has them."""

    def __init__(
        self,
        utterances: Sequence[Utterance],
        cache: FeatureCache,
        kind: Kind,
        normaliser: Normaliser,
    ) -> None:
        self.is_lowered = normaliser.is_on and normalising.case_of(utterances) == "upper"
        """Whether the corpus is all in capitals, which a model with both cases never writes."""

        def written(text: str, normaliser: Normaliser) -> str:
            return kind.written(normaliser.lower(text) if self.is_lowered else text, normaliser)

        waveforms = features_of(utterances, cache, waveform.Waveform(kind.sample_rate))
        texts = normalising.normalised_texts(utterances, normaliser, written, kind.text_rules)
        super().__init__(utterances, waveforms, texts)
        self.kind = kind
        self.normaliser = normaliser
        self._refuses_on_read = False

    def leave_out_untrainable(self) -> None:
        """Leave out the rows that are too long, or whose text the model could not write."""
        self.leave_out_by(self._untrainable, "untrainable", self._settings)
        self._refuses_on_read = self.checks_on_read

    def _untrainable(self) -> dict[int, str]:
        causes = self.rows_over(self.kind.max_seconds, "the model")
        has_missing = bool(self.kind.missing(self.texts_in_use))
        for row in self.rows:
            missing = self.kind.missing([self.texts[row]]) if has_missing else []
            if missing:
                causes.setdefault(row, f"the model cannot write {' '.join(missing)}")
            elif not self.trusts_durations:  # or else it is found out when the audio is read
                misfit = self._misfit(self._labels_of(row), self.frames(row))
                if misfit:
                    causes.setdefault(row, misfit)
        return causes

    def can_learn(self, clip: Clip) -> bool:
        """Tell whether a clip has a loss. Some of those that are only scored have none."""
        is_short = clip.seconds <= self.kind.max_seconds
        return is_short and bool(clip.labels) and not self._misfit(clip.labels, len(clip.samples))

    def _misfit(self, labels: Sequence[int], sample_count: int) -> str | None:
        """Say why the model cannot learn these labels from that much audio, if it cannot."""
        most = self.kind.max_labels
        if most is not None and len(labels) > most:
            return f"its text has {len(labels)} tokens, and the model takes {most}"
        needed = self.kind.min_samples(labels) / self.kind.sample_rate
        seconds = sample_count / self.kind.sample_rate
        if seconds < needed:
            return f"its {len(labels)} tokens need {needed:.2f} s, but it has {seconds:.2f} s"
        return None

    @property
    def _settings(self) -> object:
        """All that decides the labels and whether they fit."""
        kind = self.kind
        limits = (kind.max_seconds, kind.max_labels, kind.min_samples(range(100)))
        return (kind.config.model_type, limits, kind.to_store(), sorted(kind.tokenizer.get_vocab()))

    def _language_of(self, row: int) -> str | None:
        return self.normaliser.for_row(self.utterances[row].language).language

    def _labels_of(self, row: int) -> list[int]:
        return self.kind.labels(self.texts[row], self._language_of(row))

    @property
    def _max_samples(self) -> float:
        return self.kind.max_seconds * self.kind.sample_rate

    def example(self, index: int, choice: int | None) -> Clip:
        """Make a clip, at the speed that ``draw_lengths`` chose, if it did."""
        row = self.rows[index]
        samples = waveform.samples_of(self.features.get(row))
        labels = self._labels_of(row)
        misfit = self._misfit(labels, len(samples)) if self._refuses_on_read else None
        if misfit:
            raise Unusable(self.utterances[row].id, misfit)
        mask_seed = None
        if self.augments:
            min_samples = self.kind.min_samples(labels)
            samples = waveform.augmented(samples, min_samples, self._max_samples, choice)
            mask_seed = int(np.random.randint(1 << 31))
        samples = long_enough(samples, self.kind.sample_rate)
        return Clip(
            id=self.utterances[row].id,
            samples=samples,
            labels=labels,
            seconds=len(samples) / self.kind.sample_rate,
            language=self._language_of(row),
            mask_seed=mask_seed,
        )

    def draw_lengths(self, rng: np.random.Generator) -> DrawnLengths:
        """Draw each clip's speed, for an epoch's plan."""
        speeds = self.draw_speeds(rng, self._max_samples)
        hop = self.kind.frame_samples
        return DrawnLengths(
            frames=speeds.samples // hop + 1,
            frames_per_second=self.kind.sample_rate / hop,
            choices=speeds.indices,
        )

    @cached_property
    def min_samples(self) -> Integers | int:
        """The fewest samples that give each clip's labels enough frames."""

        def compute() -> Integers:
            return np.array([self.kind.min_samples(self._labels_of(row)) for row in self.rows])

        if self.trusts_durations:  # a speed that leaves too few is refused as the clip is made
            return 0
        return self.remembered("min-samples", self._settings, compute)
