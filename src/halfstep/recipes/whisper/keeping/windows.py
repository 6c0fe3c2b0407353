"""The data set of a run that keeps what the model could do, and its batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.audio.acoustics import Acoustics
from halfstep.data.batching.order import NONE, Integers
from halfstep.data.batching.padding import pad_and_stack
from halfstep.data.batching.shaped_plan import DrawnLengths
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.features import waveform
from halfstep.data.features.augment import SPEEDS
from halfstep.recipes.whisper.clips import Clip, augmented, collate_audio
from halfstep.recipes.whisper.features import Waves
from halfstep.recipes.whisper.input_format import POSITIONS_PER_SECOND, InputFormat
from halfstep.recipes.whisper.keeping import sounds, targets
from halfstep.recipes.whisper.keeping.joining import Window
from halfstep.recipes.whisper.keeping.sources import Recorded, Speech
from halfstep.recipes.whisper.keeping.targets import DecoderSequence, TimedTokens
from halfstep.recipes.whisper.prompt import LANGUAGE_POSITION

_TIMED_SHARE = 0.4
_CUT_OFF_SHARE = 0.7
"""How often a full window ends within a clip. Otherwise it ends before that clip."""
_PREVIOUS_TEXT_SHARE = 0.15
_LONG_PREVIOUS_TEXT_SHARE = 0.7
"""For audio that fills most of the window, and so is probably part of a long recording."""
_ZERO_FILLED_SHARE = 0.25
_OTHER_LANGUAGE_SHARE = 0.5
"""Of non-speech, since a program that detects the language may find any in it."""
_IN_A_ROOM_SHARE = 0.4
"""Of all speech alike, or the model would tell replayed speech by that, and keep to it alone."""
_OWN_SPEED = SPEEDS.index(1.0)
_PREVIOUS_TOKENS_PER_SECOND = 7
_LEAST_PREVIOUS_TOKENS = 16
_MOST_UNHEARD_TOKENS = 3


class Slot(NamedTuple):
    """An example of each epoch: one of some windows of similar lengths, or else non-speech."""

    length: int
    """The most samples that it has at its own speed."""
    speech: Speech | None = None
    windows: Sequence[Window] = ()


class Example(NamedTuple):
    """A window's audio and what is to be made of it."""

    clip: Clip
    sequence: DecoderSequence
    zeros_from: int
    """The frame from which the log-mels are zero, as OpenAI's code and faster-whisper pad them."""
    heard_positions: int = 0
    """At how many of its first positions the encoder's output is to stay the teacher's."""


@dataclass(frozen=True, kw_only=True)
class WindowBatch:
    """Padded examples. The tokens, targets and weights are ``(batch, positions, ...)``."""

    audio: Tensor | Waves
    zeros_from: Tensor
    heard_positions: Tensor
    tokens: Tensor
    targets: Tensor
    weights: Tensor
    """Those of the label and of the teacher, along the last axis."""
    first_scored: list[int]
    token_counts: list[int]
    needs_teacher: list[bool]
    ids: list[str]
    seconds: list[float]


@dataclass(kw_only=True)
class Windows:
    """Makes examples of slots. All but their lengths is drawn anew in each epoch."""

    examples_name = "windows"

    slots: Sequence[Slot]
    own: Speech
    """The training data, which lends non-speech its prompts and its previous texts."""
    language_tokens: Sequence[int]
    input_format: InputFormat
    augments: bool
    augments_on_device: bool
    acoustics: Acoustics | None = None
    """``--noise`` and ``--reverb``. Replayed speech gets them too, as it does the made-up rooms."""

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def checks_on_read(self) -> bool:
        """Whether the training data is indexed, so that an example may raise ``Unusable``."""
        return isinstance(self.own, Recorded) and self.own.clips.checks_on_read

    def origins(self) -> tuple[Recordings, Integers] | None:
        """Give the training data, and the row that each of its windows starts with."""
        if not isinstance(self.own, Recorded):
            return None
        rows = self.own.clips.rows
        firsts = [
            rows[slot.windows[0].clips[0]] if slot.speech is self.own else NONE
            for slot in self.slots
        ]
        return self.own.clips, np.array(firsts)

    def __getitem__(self, index: int) -> Example:
        which = np.random.randint(max(len(self.slots[index].windows), 1))
        return self.example(index, (which, np.random.randint(len(SPEEDS))))

    @property
    def seconds(self) -> list[float]:
        """The length of each slot."""
        return [slot.length / self._sample_rate for slot in self.slots]

    def draw_lengths(self, rng: np.random.Generator) -> DrawnLengths:
        """Draw each slot's window and speed, for an epoch's plan."""
        extractor = self.input_format.extractor
        which = rng.integers([max(len(slot.windows), 1) for slot in self.slots])
        samples = np.array([slot.length for slot in self.slots])
        speeds = np.full_like(samples, _OWN_SPEED)
        if self.augments:
            speeds, changed = waveform.draw_speeds(rng, samples, 0, extractor.n_samples)
            is_full = samples == extractor.n_samples
            samples = np.where(is_full, samples, changed)
        return DrawnLengths(
            frames=samples // extractor.hop_length,
            frames_per_second=extractor.sampling_rate / extractor.hop_length,
            choices=np.stack([which, speeds], axis=1),
        )

    def example(self, index: int, choice: Any) -> Example:
        """Make a slot's example, given which of its windows it is and the index of its speed."""
        slot = self.slots[index]
        which, speed = map(int, choice)
        is_timed = bool(self.input_format.timestamps) and np.random.random() < _TIMED_SHARE
        if slot.speech is None:
            return self._non_speech(slot.length, speed, is_timed)
        return self._speech(slot.speech, slot.windows[which], speed, is_timed)

    @property
    def _sample_rate(self) -> int:
        return int(self.input_format.extractor.sampling_rate)

    def _speech(self, speech: Speech, window: Window, speed: int, is_timed: bool) -> Example:
        most_samples = self.input_format.extractor.n_samples
        parts = [speech.samples(index) for index in window.clips]
        starts = _placed(parts, window, most_samples)
        del parts[len(starts) :]
        is_cut_off = starts[-1] + len(parts[-1]) > most_samples
        if is_cut_off and np.random.random() >= _CUT_OFF_SHARE:
            del parts[-1], starts[-1]
            is_cut_off = False
        indices = window.clips[: len(parts)]
        samples = _joined([self._anywhere(part) for part in parts], starts)[:most_samples]
        name = " + ".join(map(speech.name, indices))
        clip = self._clip(name, samples, _OWN_SPEED if is_cut_off else speed)

        prompt = speech.prompts[indices[0]]
        texts = [speech.tokens(index) for index in indices]
        if not texts[0]:
            return self._finish(clip, targets.of_non_speech(self.input_format, prompt, is_timed))

        timed_tokens = len(prompt) + sum(len(text) + 2 for text in texts)
        is_timed = is_timed and timed_tokens <= self.input_format.max_tokens
        stretch = clip.length / len(samples)
        spoken = []
        for text, part, start in zip(texts, parts, starts, strict=True):
            span = (0.0, 0.0)
            if is_timed or is_cut_off:
                span = targets.speech_span(part, self._sample_rate)
            first, last = ((start / self._sample_rate + time) * stretch for time in span)
            spoken.append(TimedTokens(text, first, last))
        if is_cut_off and spoken[-1].start >= clip.seconds:  # only its leading silence is heard
            del spoken[-1]
        elif is_cut_off and (spoken[-1].end or 0) > clip.seconds:
            spoken[-1] = spoken[-1]._replace(end=None)
        sequence = targets.of_speech(
            self.input_format,
            prompt,
            spoken,
            is_timed=is_timed,
            teacher_shares=speech.teacher_shares,
        )
        previous = self._previous_text(speech, window.previous, clip, is_timed)
        example = self._finish(clip, sequence.after(previous, self.input_format))
        if not speech.teacher_shares.words:
            return example
        return example._replace(heard_positions=int(clip.seconds * POSITIONS_PER_SECOND))

    def _non_speech(self, length: int, speed: int, is_timed: bool) -> Example:
        samples = sounds.non_speech(length, self._sample_rate)
        clip = self._clip("generated non-speech", samples, speed)
        lenders = np.random.randint(len(self.own.texts), size=8).tolist()
        prompt = list(self.own.prompts[lenders[0]])
        if self.language_tokens and np.random.random() < _OTHER_LANGUAGE_SHARE:
            prompt[LANGUAGE_POSITION] = int(np.random.choice(self.language_tokens))
        sequence = targets.of_non_speech(self.input_format, prompt, is_timed)
        previous = self._previous_text(self.own, lenders, clip, is_timed)
        return self._finish(clip, sequence.after(previous, self.input_format))

    def _anywhere(self, samples: Floats) -> Floats:
        has_own_rooms = self.acoustics is not None and self.acoustics.rooms is not None
        if self.augments and not has_own_rooms and np.random.random() < _IN_A_ROOM_SHARE:
            samples = sounds.in_a_room(samples, self._sample_rate)
        if self.acoustics:
            samples = self.acoustics.apply(samples, self._sample_rate, self.acoustics.draw())
        return samples

    def _clip(self, name: str, samples: Floats, speed: int) -> Clip:
        perturbation = None
        if self.augments:
            samples, perturbation = augmented(
                samples, self.input_format, speed, self.augments_on_device
            )
        length = perturbation.length if perturbation else len(samples)
        return Clip(name, samples, (), length / self._sample_rate, perturbation)

    def _previous_text(
        self, speech: Speech, indices: Sequence[int], clip: Clip, is_timed: bool
    ) -> list[int]:
        """Now and then give the text before a window. It is only read, so its times are rough."""
        is_long = clip.seconds > self.input_format.extractor.chunk_length / 2
        if np.random.random() >= (_LONG_PREVIOUS_TEXT_SHARE if is_long else _PREVIOUS_TEXT_SHARE):
            return []
        tokens: list[int] = []
        time = 0.0
        for text in map(speech.tokens, indices):
            seconds = len(text) / 3
            if time + seconds > self.input_format.extractor.chunk_length:
                time = 0.0
            if is_timed:
                timestamp = self.input_format.timestamp
                text = [timestamp(time), *text, timestamp(time + seconds)]
            tokens += text
            time += seconds
        if not is_timed:  # the last window then ended anywhere, which is no cue to repeat its end
            del tokens[len(tokens) - np.random.randint(_MOST_UNHEARD_TOKENS + 1) :]
        return tokens[-most_previous_tokens(clip.seconds) :]

    def _finish(self, clip: Clip, sequence: DecoderSequence) -> Example:
        log_mel = self.input_format.log_mel
        is_zero_filled = np.random.random() < _ZERO_FILLED_SHARE
        zeros_from = clip.length // log_mel.hop if is_zero_filled else log_mel.window_frames
        return Example(clip, sequence, zeros_from)


def most_previous_tokens(seconds: float) -> int:
    """Bound the previous text by a window's length, so that a batch's shapes follow from that."""
    return _LEAST_PREVIOUS_TOKENS + int(_PREVIOUS_TOKENS_PER_SECOND * seconds)


def collate(examples: Sequence[Example], input_format: InputFormat, on_device: bool) -> WindowBatch:
    """Pad examples into a batch. With ``on_device``, the loss function computes the log-mels."""
    clips = [example.clip for example in examples]
    sequences = [example.sequence for example in examples]
    first_scored = [len(tokens) - len(wanted) for tokens, wanted in sequences]
    rows = [
        np.pad(np.array(sequence.targets, np.float32), ((first, 0), (0, 0)))
        for first, sequence in zip(first_scored, sequences, strict=True)
    ]
    padded = pad_and_stack(rows)  # fp32 holds every token's number exactly
    return WindowBatch(
        audio=collate_audio(clips, input_format, on_device=on_device),
        zeros_from=torch.tensor([example.zeros_from for example in examples]),
        heard_positions=torch.tensor([example.heard_positions for example in examples]),
        tokens=pad_and_stack([sequence.tokens for sequence in sequences], torch.long),
        targets=padded[:, :, 0].long(),
        weights=padded[:, :, 1:].contiguous(),
        first_scored=first_scored,
        token_counts=[len(sequence.tokens) for sequence in sequences],
        needs_teacher=[any(t.teacher_weight for t in sequence.targets) for sequence in sequences],
        ids=[clip.id for clip in clips],
        seconds=[clip.seconds for clip in clips],
    )


def _placed(parts: Sequence[Floats], window: Window, most_samples: int) -> list[int]:
    """Give the starts of the clips that begin in the window. Only the last may end after it.

    They are the plan's, unless that was made from estimated lengths and a clip is longer.
    """
    starts = []
    end = 0
    for part, planned in zip(parts, window.starts, strict=False):
        start = max(planned, end)
        if start >= most_samples:
            break
        starts.append(start)
        end = start + len(part)
    return starts


def _joined(parts: Sequence[Floats], starts: Sequence[int]) -> Floats:
    """Put clips at their starts. The gaps are silent, since a recording's may hold other words."""
    samples = np.zeros(starts[-1] + len(parts[-1]), np.float32)
    for part, start in zip(parts, starts, strict=True):
        samples[start : start + len(part)] = part
    return samples
