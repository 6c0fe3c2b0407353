"""Utterances as the Tacotrons take them: symbols, mels and perhaps a speaker's embedding."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.batching.padding import stacked
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.utterance import Utterance
from halfstep.data.features.cache import FeatureCache
from halfstep.data.text.symbols import is_spoken
from halfstep.recipes.speaker_encoder.encoder import Encoder
from halfstep.recipes.tacotron.voice import Description

MAX_SECONDS = 30.0


@dataclass(frozen=True)
class Clip:
    id: str
    text: Sequence[int]
    mels: Floats
    speaker: Floats | None
    seconds: float


@dataclass(frozen=True)
class Batch:
    text: Tensor
    """``(batch, symbols)``"""
    text_lengths: list[int]
    mels: Tensor
    """``(batch, frames, bands)``"""
    lengths: list[int]
    speakers: Tensor | None
    ids: list[str]
    seconds: list[float]


def collate(clips: Sequence[Clip], silence: float) -> Batch:
    return Batch(
        stacked([clip.text for clip in clips], torch.long),
        [len(clip.text) for clip in clips],
        stacked([clip.mels for clip in clips], fill=silence),
        [len(clip.mels) for clip in clips],
        None if clips[0].speaker is None else stacked([clip.speaker for clip in clips]),
        [clip.id for clip in clips],
        [clip.seconds for clip in clips],
    )


def _stored_embedding(utterance: Utterance, size: int) -> Floats | None:
    """SV2TTS keeps ``embeds/embed-X.npy`` for ``mels/mel-X.npy``."""
    mel = utterance.audio.path
    with suppress(OSError, ValueError, EOFError, AttributeError):
        if mel.name.startswith("mel-") and mel.suffix == ".npy":
            stored = np.load(mel.parent.parent / "embeds" / f"embed{mel.name[3:]}", mmap_mode="r")
            if stored.shape == (size,) and stored.dtype.kind == "f" and np.isfinite(stored).all():
                return np.array(stored, np.float32)
    return None


class Clips(Recordings):
    def __init__(
        self,
        utterances: Sequence[Utterance],
        cache: FeatureCache,
        described: Description,
        encoder: Encoder | None,
    ) -> None:
        features = cache.features([u.audio for u in utterances], described.mels)
        cleaned = [described.symbols.clean(u.text) for u in utterances]
        super().__init__(utterances, features, [t * any(map(is_spoken, t)) for t in cleaned])
        self.described, self.spelled = described, described.symbols.spell(self.texts)
        causes = {row: cause for row in self.rows if (cause := self._unsuitable(row))}
        self.leave_out(causes)
        self.speakers: dict[int, Floats] = {}
        if encoder:
            voices = encoder.voices([utterances[row] for row in self.rows], cache)
            embedded = zip(voices.rows, encoder.embed_all(voices), strict=True)
            self.speakers = {self.rows[at]: embedding for at, embedding in embedded}
            for row in self.rows:
                if (stored := _stored_embedding(utterances[row], described.speaker)) is not None:
                    self.speakers[row] = stored
            cause = "the speaker encoder needs its audio, or an embedding as SV2TTS stores it"
            self.leave_out({row: cause for row in self.rows if row not in self.speakers})

    def _unsuitable(self, row: int) -> str | None:
        seconds, count = self.seconds_of(row), len(self.spelled[row])
        if seconds > MAX_SECONDS:
            return f"it lasts {seconds:.0f} s, over a Tacotron's limit of {MAX_SECONDS:g} s"
        if count > max(self.frames(row), 60 * seconds):
            return f"its {count} symbols cannot be spoken in {seconds:.2f} s"
        return None

    def measured(self) -> dict[str, float]:
        """The fields of a ``Description`` that follow from the data."""
        paces = [self.seconds_of(row) / (len(self.spelled[row]) + 1) for row in self.rows]
        lengths = [len(self.texts[row]) for row in self.rows]
        return {
            "seconds_per_symbol": float(np.percentile(paces, 90)),
            "most_characters": int(np.clip(max(lengths), 30, 200)),
        }

    def __getitem__(self, index: int) -> Clip:
        row, known = self.rows[index], self.described
        text, mels = known.symbols.encode(self.spelled[row]), known.to_model(self.features.get(row))
        name, speaker = self.utterances[row].id, self.speakers.get(row)
        return Clip(name, text or [0], mels, speaker, self.seconds_of(row))
