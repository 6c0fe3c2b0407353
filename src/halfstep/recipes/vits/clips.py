"""Utterances as VITS takes them: symbols, samples and a speaker."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from halfstep.data.audio import Floats
from halfstep.data.batching.shaped_plan import DrawnLengths
from halfstep.data.corpus.recordings import Recordings, digest_of_lines
from halfstep.data.corpus.records import Utterance
from halfstep.data.features import waveform
from halfstep.data.features.cache import FeatureCache
from halfstep.data.text import tags
from halfstep.data.text.symbols import is_spoken
from halfstep.recipes.vits import batches
from halfstep.recipes.vits.batches import Clip
from halfstep.recipes.vits.description import Description

_MAX_SECONDS = 30.0
_LEVEL_SECONDS = 0.02
_SILENCE_DB = 35
"""What is this far below a clip's loudest moment is silence."""
_KEPT_SILENCE_SECONDS = 0.2
_MAX_NAME_SHOWN = 40
_RAW_PHONEMES = re.compile(r"(\[\[[^\[\]]*\]\])")


@dataclass(frozen=True)
class Trimmed:
    """A feature extractor that gives the samples, less long silences at both ends.

    A voice would learn those as pauses. Its ``repr`` is a key of the feature cache.
    """

    sample_rate: int
    bands: ClassVar[int] = 1
    stored_as: ClassVar[type] = np.int16

    @property
    def frames_per_second(self) -> float:
        """The sample rate again, since each sample is a frame to the cache."""
        return self.sample_rate

    def __call__(self, samples: Floats) -> Floats:
        size = round(_LEVEL_SECONDS * self.sample_rate)
        blocks = np.pad(samples, (0, size - len(samples) % size)).reshape(-1, size)
        powers = blocks.var(axis=1, dtype=np.float64)
        sounding = np.flatnonzero(powers >= powers.max() / 10 ** (_SILENCE_DB / 10))
        margin = round(_KEPT_SILENCE_SECONDS * self.sample_rate)
        start = max(sounding[0] * size - margin, 0)
        end = (sounding[-1] + 1) * size + margin
        return waveform.Waveform()(samples[start:end])


class Clips(Recordings):
    """The utterances that a VITS can train on or be scored on, as a data set.

    Attributes:
        description: Of the voice. A new run replaces it once its symbols and speakers are known.
        spellings: The symbols of each utterance, by row, whether or not the voice has them.
    """

    def __init__(
        self,
        utterances: Sequence[Utterance],
        cache: FeatureCache,
        description: Description,
        slice_frames: int,
    ) -> None:
        front_end = description.front_end
        texts = [utterance.text for utterance in utterances]
        if front_end.normalise:
            texts = [_without_tags(text) for text in texts]
        self.spellings = front_end.spell(texts)
        spoken_texts = [
            text if any(map(is_spoken, spelling)) else ""
            for text, spelling in zip(texts, self.spellings, strict=True)
        ]
        sources = [utterance.audio for utterance in utterances]
        samples = cache.features(sources, Trimmed(description.mels.sample_rate))
        super().__init__(utterances, samples, spoken_texts)
        self.description = description
        self._slice_frames = slice_frames
        self._leave_out_unsuitable()

    def __getitem__(self, index: int) -> Clip:
        return self.clip(index, place=np.random.random())

    def clip(self, index: int, place: float) -> Clip:
        """Make a clip whose slice lies this share of the way from its start to its end."""
        row = self.rows[index]
        frames = self.latent_frames(row)
        length = frames * self.description.config.hop
        samples = waveform.samples_of(self.features.get(row))[:length]
        speakers = self.description.speakers
        return Clip(
            id=self.utterances[row].id,
            symbol_ids=self.description.front_end.encode(self.spellings[row]),
            samples=np.pad(samples, (0, length - len(samples))),
            frames=frames,
            first_frame=int(place * (frames - self._slice_frames + 1)),
            speaker=speakers.index(self.speaker_of(row)) if len(speakers) > 1 else 0,
            seconds=self.seconds_of(row),
        )

    def latent_frames(self, row: int) -> int:
        """Give a clip's length in the model's frames. A short one is padded to hold a slice."""
        return max(self.frames(row) // self.description.config.hop, self._slice_frames)

    def speaker_of(self, row: int) -> str:
        """Give the name of a row's speaker, which is empty if the corpus has none."""
        return self.utterances[row].speaker or ""

    def speaker_names(self) -> list[str]:
        """List the speakers that the clips in use name, in order."""
        return sorted({self.speaker_of(row) for row in self.rows} - {""})

    def draw_lengths(self, rng: np.random.Generator) -> DrawnLengths:
        """Give the clips' padded frames, for an epoch's plan. No augmentation changes them."""
        frames = np.array([batches.fixed_frames(self.latent_frames(row)) for row in self.rows])
        return DrawnLengths(frames, self.description.mels.frames_per_second, choices=frames)

    def example(self, index: int, choice: int) -> Clip:
        """Make a clip for a planned step."""
        return self[index]

    @property
    def identity(self) -> str:
        """A hash of the ids, the transcripts, and the speakers if the voice has several."""
        if len(self.description.speakers) < 2:
            return super().identity
        return digest_of_lines(itertools.chain([super().identity], map(self.speaker_of, self.rows)))

    def leave_out_unknown_speakers(self) -> None:
        """If the voice has several speakers, leave out the clips that are of none of them."""
        known = set(self.description.speakers)
        if len(known) < 2:
            return
        causes = {}
        for row in self.rows:
            name = self.speaker_of(row)
            if not name:
                causes[row] = "it names no speaker, and the voice has several"
            elif name not in known:
                causes[row] = f"the voice has no speaker {name[:_MAX_NAME_SHOWN]!r}"
        self.leave_out(causes)

    def _leave_out_unsuitable(self) -> None:
        front_end = self.description.extended(self.spellings).front_end
        causes = {}
        for row in self.rows:
            seconds = self.seconds_of(row)
            spelling = self.spellings[row]
            if seconds > _MAX_SECONDS:
                causes[row] = f"it lasts {seconds:.0f} s, over VITS's limit of {_MAX_SECONDS:g} s"
            elif len(front_end.encode(spelling)) > self.latent_frames(row):
                causes[row] = f"its {len(spelling)} symbols cannot be spoken in {seconds:.2f} s"
        self.leave_out(causes)


def _without_tags(text: str) -> str:
    """Drop tags such as ``[noise]``, but not the phonemes in ``[[double brackets]]``."""
    parts = _RAW_PHONEMES.split(text)
    parts[::2] = map(tags.remove, parts[::2])
    return "".join(parts).strip()
