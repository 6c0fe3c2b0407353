"""Utterances as Whisper takes them: log-mels, and tokens after a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.batching.padding import stacked
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.utterance import Utterance
from halfstep.data.features import mel, waveform
from halfstep.data.features.cache import FeatureCache
from halfstep.data.text.units import normalise, usual_case

_PROMPT_TOKENS = 4
_SILENT_FRAMES = 32
_FRAME_MULTIPLE = 32
_DYNAMIC_RANGE = 8.0


@dataclass(frozen=True)
class Input:
    """What a checkpoint expects of its audio and its text."""

    extractor: Any
    tokenizer: Any
    max_tokens: int

    @property
    def window_frames(self) -> int:
        return int(self.extractor.nb_max_frames)

    def log_mel(self, samples: Floats) -> Floats:
        """``(frames, bands)``: the start of the stock features. The last frame fills the window."""
        known = self.extractor
        rate, fft, hop = known.sampling_rate, known.n_fft, known.hop_length
        frames = min(len(samples) // hop + _SILENT_FRAMES, self.window_frames)
        bank = mel.filters(rate, fft, known.feature_size, 0.0, 8000.0)
        power = mel.spectrogram(
            np.pad(samples, (0, frames * hop - len(samples))), bank, fft, hop, 2
        )
        logs = np.log10(np.maximum(power[:-1], 1e-10))
        scaled: Floats = (np.maximum(logs, logs.max() - _DYNAMIC_RANGE) + 4) / 4
        return scaled

    def encode(self, text: str) -> list[int]:
        """With the leading space that Whisper writes, unless that would be a token by itself."""
        options = {"add_special_tokens": False, "split_special_tokens": True}
        tokens: list[int] = self.tokenizer.encode(f" {text}", **options)
        if self.tokenizer.decode(tokens[:1]) == " ":  # which decoding forbids at the start
            tokens = self.tokenizer.encode(text, **options)
        return [*tokens, self.tokenizer.eos_token_id]


@dataclass(frozen=True)
class Clip:
    id: str
    samples: Floats
    labels: Sequence[int]
    seconds: float


@dataclass(frozen=True)
class Batch:
    mels: Tensor
    """``(batch, bands, frames)``"""
    labels: Tensor
    """``(batch, tokens)``, without the prompt and with the end token."""
    label_lengths: list[int]
    ids: list[str]
    seconds: list[float]


def collate(clips: Sequence[Clip], form: Input, whole_window: bool = False) -> Batch:
    mels = [form.log_mel(clip.samples) for clip in clips]
    frames = -(-max(map(len, mels)) // _FRAME_MULTIPLE) * _FRAME_MULTIPLE
    frames = form.window_frames if whole_window else min(frames, form.window_frames)
    filled = [np.pad(m.T, ((0, 0), (0, frames - len(m))), mode="edge") for m in mels]
    return Batch(
        torch.from_numpy(np.stack(filled)),
        stacked([clip.labels for clip in clips], torch.long),
        [len(clip.labels) for clip in clips],
        [clip.id for clip in clips],
        [clip.seconds for clip in clips],
    )


class Clips(Recordings):
    """Texts keep their case and punctuation, unless the whole corpus is in capitals."""

    def __init__(self, utterances: Sequence[Utterance], cache: FeatureCache, form: Input) -> None:
        self.form, self.augments = form, False
        self.lowered = usual_case(u.text for u in utterances) == "upper"
        texts = [" ".join(u.text.split()) * bool(normalise(u.text, "lower")) for u in utterances]
        stored = waveform.Waveform(form.extractor.sampling_rate)
        features = cache.features([u.audio for u in utterances], stored)
        super().__init__(
            utterances, features, [t.lower() for t in texts] if self.lowered else texts
        )

    def too_long(self) -> dict[int, str]:
        causes, extractor, most = {}, self.form.extractor, self.form.max_tokens
        for row in self.rows:
            if self.frames(row) > extractor.n_samples:
                causes[row] = (
                    f"it lasts {self.seconds_of(row):.1f} s, and Whisper's window is "
                    f"{extractor.chunk_length} s; split the audio and its text"
                )
            elif (count := _PROMPT_TOKENS + len(self.form.encode(self.texts[row]))) > most:
                causes[row] = f"its text has {count} tokens, and Whisper takes {most}"
        return causes

    def __getitem__(self, index: int) -> Clip:
        row, extractor = self.rows[index], self.form.extractor
        samples = waveform.samples_of(self.features.get(row))
        if self.augments:
            samples = waveform.augmented(samples, 0, extractor.n_samples)
        labels, seconds = self.form.encode(self.texts[row]), len(samples) / extractor.sampling_rate
        return Clip(self.utterances[row].id, samples, labels, seconds)
