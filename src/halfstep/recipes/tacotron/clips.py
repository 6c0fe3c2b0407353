"""Utterances as the Tacotrons take them: symbols, mels and perhaps a speaker's embedding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.batching.padding import pad_and_stack
from halfstep.data.batching.shaped_plan import DrawnLengths
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.records import Utterance
from halfstep.data.features.cache import FeatureCache
from halfstep.data.text import languages
from halfstep.data.text.symbols import Symbols, is_spoken
from halfstep.recipes.speaker_encoder.embedder import SpeakerEmbedder, voice_recordings
from halfstep.recipes.tacotron.description import Description

_MAX_SECONDS = 30.0
_MAX_SYMBOLS_PER_SECOND = 60
_PADDING_ID = 0


@dataclass(frozen=True, kw_only=True)
class Clip:
    """One training example."""

    id: str
    symbol_ids: Sequence[int]
    mels: Floats
    """``(frames, bands)``, on the model's scale."""
    speaker: Floats | None
    """The speaker embedding, for a model that is conditioned on one."""
    seconds: float


@dataclass(frozen=True)
class Batch:
    """Padded clips. Saved bad batches name this class, its module and its fields."""

    text: Tensor
    """``(batch, symbols)`` ids."""
    text_lengths: list[int]
    mels: Tensor
    """``(batch, frames, bands)``"""
    lengths: list[int]
    """In frames."""
    speakers: Tensor | None
    """``(batch, speaker_size)`` embeddings."""
    ids: list[str]
    seconds: list[float]


def collate(clips: Sequence[Clip], silence: float) -> Batch:
    """Make a batch, with the mels padded by the value ``silence``."""
    has_speakers = clips[0].speaker is not None
    return Batch(
        text=pad_and_stack([clip.symbol_ids for clip in clips], torch.long),
        text_lengths=[len(clip.symbol_ids) for clip in clips],
        mels=pad_and_stack([clip.mels for clip in clips], fill=silence),
        lengths=[len(clip.mels) for clip in clips],
        speakers=pad_and_stack([clip.speaker for clip in clips]) if has_speakers else None,
        ids=[clip.id for clip in clips],
        seconds=[clip.seconds for clip in clips],
    )


class Clips(Recordings):
    """The utterances that a Tacotron can train on or be scored on, as a data set.

    Attributes:
        description: Of the model. A new run replaces it once the symbol table is complete.
        spellings: The symbols of each utterance, by row, whether or not the table has them.
        speakers: The speaker embeddings by row, if the model is conditioned on them.
    """

    def __init__(
        self,
        utterances: Sequence[Utterance],
        cache: FeatureCache,
        description: Description,
        embedder: SpeakerEmbedder | None,
    ) -> None:
        features = cache.features([utterance.audio for utterance in utterances], description.mels)
        super().__init__(utterances, features, _cleaned_texts(utterances, description.symbols))
        self.description = description
        self.spellings = description.symbols.spell(self.texts)
        self._leave_out_unsuitable()
        self.speakers: dict[int, Floats] = {}
        if embedder:
            self._embed_speakers(embedder, cache)

    def __getitem__(self, index: int) -> Clip:
        row = self.rows[index]
        symbol_ids = self.description.symbols.encode(self.spellings[row])
        return Clip(
            id=self.utterances[row].id,
            symbol_ids=symbol_ids or [_PADDING_ID],
            mels=self.description.to_model_scale(self.features.get(row)),
            speaker=self.speakers.get(row),
            seconds=self.seconds_of(row),
        )

    def draw_lengths(self, rng: np.random.Generator) -> DrawnLengths:
        """Give the clips' frames, for an epoch's plan. No augmentation changes them."""
        frames = self.features.frames[self.rows, 0].astype(np.int64)
        return DrawnLengths(frames, self.features.settings.frames_per_second, choices=frames)

    def example(self, index: int, choice: int) -> Clip:
        """Make a clip for a planned step."""
        return self[index]

    def _leave_out_unsuitable(self) -> None:
        causes = {}
        for row in self.rows:
            seconds = self.seconds_of(row)
            symbol_count = len(self.spellings[row])
            if seconds > _MAX_SECONDS:
                causes[row] = (
                    f"it lasts {seconds:.0f} s, over a Tacotron's limit of {_MAX_SECONDS:g} s"
                )
            elif symbol_count > max(self.frames(row), _MAX_SYMBOLS_PER_SECOND * seconds):
                causes[row] = f"its {symbol_count} symbols cannot be spoken in {seconds:.2f} s"
        self.leave_out(causes)

    def _embed_speakers(self, embedder: SpeakerEmbedder, cache: FeatureCache) -> None:
        """Embed each utterance. An embedding that is stored with the corpus takes precedence."""
        voices = voice_recordings([self.utterances[row] for row in self.rows], cache)
        for index, embedding in zip(voices.rows, embedder.embed_all(voices), strict=True):
            self.speakers[self.rows[index]] = embedding
        for row in self.rows:
            stored = _stored_embedding(self.utterances[row], self.description.speaker_size)
            if stored is not None:
                self.speakers[row] = stored
        cause = "the speaker encoder needs its audio, or an embedding as SV2TTS stores it"
        self.leave_out({row: cause for row in self.rows if row not in self.speakers})


def _cleaned_texts(utterances: Sequence[Utterance], symbols: Symbols) -> list[str]:
    """Clean the transcripts. One of punctuation alone becomes empty, and so is left out."""
    named = {languages.code(utterance.language) for utterance in utterances} - {None}
    is_multilingual = len(named) > 1 and symbols.version > 1
    texts = []
    for utterance in utterances:
        language = utterance.language if is_multilingual else None
        own_symbols = replace(symbols, language=language) if language else symbols
        text = own_symbols.clean(utterance.text)
        texts.append(text if any(is_spoken(character) for character in text) else "")
    return texts


def _stored_embedding(utterance: Utterance, size: int) -> Floats | None:
    """Read ``embeds/embed-X.npy``, which SV2TTS keeps for ``mels/mel-X.npy``, if it is usable."""
    mel_file = utterance.audio.path
    if not (mel_file.name.startswith("mel-") and mel_file.suffix == ".npy"):
        return None
    name = "embed-" + mel_file.name.removeprefix("mel-")
    try:
        stored = np.load(mel_file.parent.parent / "embeds" / name, mmap_mode="r")
        if stored.shape == (size,) and stored.dtype.kind == "f" and np.isfinite(stored).all():
            return np.array(stored, np.float32)
    except (OSError, ValueError, EOFError, AttributeError):
        return None
    return None
