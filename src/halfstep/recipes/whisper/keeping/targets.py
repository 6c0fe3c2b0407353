"""What the decoder reads in a window and is to predict, in the format of Whisper's pretraining.

[previous-text token, earlier text] start, language, task, no-timestamps, text, end
[previous-text token, earlier text] start, language, task, time, text, time, time, ..., end
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from halfstep.data.audio import Floats, activity
from halfstep.recipes.whisper.clips import InputFormat

_TIMESTAMP_TEACHER_SHARE = 0.5
_NON_SPEECH_WEIGHT = 2.0
"""It has two or three tokens, where speech as long has up to a hundred."""
_TEACHER_WEIGHT = 1.0

_LEAST_SOUND_FRAMES = 4
_BELOW_THE_LOUDEST = 1e-3
"""In power. What is fainter than this, at a clip's ends, is breath or the room."""


class Target(NamedTuple):
    """A token to predict, with the weights of its cross-entropy and of following the teacher."""

    token: int
    label_weight: float
    teacher_weight: float

    @classmethod
    def shared(cls, token: int, teacher_share: float) -> "Target":
        """Divide the weight between the two."""
        return cls(token, 1 - teacher_share, _TEACHER_WEIGHT * teacher_share)


class Spoken(NamedTuple):
    """A clip's text, and when in the window it is spoken, in seconds."""

    tokens: Sequence[int]
    start: float
    end: float | None
    """``None`` if the window ends first."""


class Decoding(NamedTuple):
    """The decoder's input, whose last positions each have a target."""

    tokens: list[int]
    targets: list[Target]

    def after(self, previous: Sequence[int], input_format: InputFormat) -> "Decoding":
        """Put as much of the end of an earlier text before it as the decoder has room for."""
        marker = input_format.previous_text_token
        room = min(input_format.max_tokens // 2, input_format.max_tokens - len(self.tokens)) - 1
        if marker is None or room < 1 or not previous:
            return self
        return self._replace(tokens=[marker, *previous[-room:], *self.tokens])


def of_speech(
    input_format: InputFormat,
    prompt: Sequence[int],
    spoken: Sequence[Spoken],
    *,
    is_timed: bool,
    teacher_share: float,
    teaches_language: bool,
) -> Decoding:
    """Lay out a window's texts. Of one that is cut off there is only its start, to go on from."""
    start, *rest = prompt[:-1] if is_timed else prompt
    # The user chooses the task and the timestamps, so there the model only stays as it was.
    targets = [Target.shared(token, teacher_share=1.0) for token in rest]
    if teaches_language:
        targets[0] = Target.shared(rest[0], teacher_share=0.0)

    time_share = max(teacher_share, _TIMESTAMP_TEACHER_SHARE)
    for text in spoken:
        if is_timed:
            targets.append(Target.shared(input_format.timestamp(text.start), time_share))
        if text.end is not None:
            targets += [Target.shared(token, teacher_share) for token in text.tokens]
            if is_timed:
                targets.append(Target.shared(input_format.timestamp(text.end), time_share))
    targets.append(Target.shared(input_format.tokenizer.eos_token_id, teacher_share))
    return Decoding([start, *(target.token for target in targets[:-1])], targets)


def of_non_speech(input_format: InputFormat, prompt: Sequence[int], is_timed: bool) -> Decoding:
    """Lay out a window without speech: the no-speech token at the start, and then no text."""
    start, *rest = prompt[:-1] if is_timed else prompt
    labels = input_format.encode("")
    targets = [Target(token, 0.0, 0.0) for token in rest]
    targets += [Target(token, _NON_SPEECH_WEIGHT, 0.0) for token in labels]
    if input_format.no_speech_token is not None and rest:
        targets[0] = Target(input_format.no_speech_token, _NON_SPEECH_WEIGHT, 0.0)
    return Decoding([start, *rest, *labels[:-1]], targets)


def speech_span(samples: Floats, sample_rate: int) -> tuple[float, float]:
    """Find when a clip's speech starts and ends, in seconds, within the silence around it."""
    hop = sample_rate // activity.FRAMES_PER_SECOND
    power = np.add.reduceat(np.square(samples), np.arange(0, len(samples), hop))
    is_loud = activity.sound(samples, sample_rate) & (power > _BELOW_THE_LOUDEST * power.max())
    runs = [run for run in activity.runs(is_loud) if run[1] - run[0] >= _LEAST_SOUND_FRAMES]
    if not runs:
        return 0.0, len(samples) / sample_rate
    end = min(runs[-1][1] * hop, len(samples))
    return runs[0][0] * hop / sample_rate, end / sample_rate
