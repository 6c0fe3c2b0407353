"""What the decoder reads in a window and is to predict, in the format of Whisper's pretraining.

[previous-text token, earlier text] start, language, task, no-timestamps, text, end
[previous-text token, earlier text] start, language, task, time, text, time, time, ..., end
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from halfstep.data.audio import Floats, activity
from halfstep.recipes.whisper.input_format import InputFormat

_TIMESTAMP_WEIGHT = 0.5
"""No model can tell a time to 20 ms, so much of that gradient is noise."""
_NON_SPEECH_WEIGHT = 2.0
"""It has two or three tokens, where speech as long has up to a hundred."""
_TEACHER_WEIGHT = 3.0

_LEAST_SOUND_FRAMES = 4
_BELOW_THE_LOUDEST = 1e-3
"""In power. What is fainter than this, at a clip's ends, is breath or the room."""


class Target(NamedTuple):
    """A token to predict, with the weights of its cross-entropy and of following the teacher."""

    token: int
    label_weight: float
    teacher_weight: float


class TeacherShares(NamedTuple):
    """For each kind of token, the share of the loss that is for agreeing with the teacher."""

    words: float
    times: float
    language: float


class TimedTokens(NamedTuple):
    """A clip's text, and when in the window it is spoken, in seconds."""

    tokens: Sequence[int]
    start: float
    end: float | None
    """``None`` if the window ends first."""


class DecoderSequence(NamedTuple):
    """The decoder's input, whose last positions each have a target."""

    tokens: list[int]
    targets: list[Target]

    def after(self, previous: Sequence[int], input_format: InputFormat) -> "DecoderSequence":
        """Put as much of the end of an earlier text before it as the decoder has room for."""
        marker = input_format.previous_text_token
        room = min(input_format.max_tokens // 2, input_format.max_tokens - len(self.tokens)) - 1
        if marker is None or room < 1 or not previous:
            return self
        return self._replace(tokens=[marker, *previous[-room:], *self.tokens])


def of_speech(
    input_format: InputFormat,
    prompt: Sequence[int],
    spoken: Sequence[TimedTokens],
    *,
    is_timed: bool,
    teacher_shares: TeacherShares,
) -> DecoderSequence:
    """Lay out a window's texts. Of one that is cut off there is only its first time or token."""
    start, *rest = prompt[:-1] if is_timed else prompt
    targets = [Target(token, 0.0, 0.0) for token in rest]  # the user chooses the task and timing
    if rest:  # a model for English alone has no language, but must still tell that there is speech
        targets[0] = _shared(rest[0], teacher_shares.language)

    def timestamp(seconds: float) -> Target:
        target = _shared(input_format.timestamp(seconds), teacher_shares.times)
        return target._replace(label_weight=_TIMESTAMP_WEIGHT * target.label_weight)

    for text in spoken:
        if is_timed:
            targets.append(timestamp(text.start))
        if text.end is not None:
            targets += [_shared(token, teacher_shares.words) for token in text.tokens]
            if is_timed:
                targets.append(timestamp(text.end))
    last = input_format.tokenizer.eos_token_id
    if not is_timed and spoken[-1].end is None:  # how many of its words are heard is not known
        last = spoken[-1].tokens[0]
    targets.append(_shared(last, teacher_shares.words))
    return DecoderSequence([start, *(target.token for target in targets[:-1])], targets)


def of_non_speech(
    input_format: InputFormat, prompt: Sequence[int], is_timed: bool
) -> DecoderSequence:
    """Lay out a window without speech: the no-speech token at the start, and then no text."""
    start, *rest = prompt[:-1] if is_timed else prompt
    labels = input_format.encode("")
    targets = [Target(token, 0.0, 0.0) for token in rest]
    targets += [Target(token, _NON_SPEECH_WEIGHT, 0.0) for token in labels]
    if input_format.no_speech_token is not None and rest:
        targets[0] = Target(input_format.no_speech_token, _NON_SPEECH_WEIGHT, 0.0)
    return DecoderSequence([start, *rest, *labels[:-1]], targets)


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


def _shared(token: int, teacher_share: float) -> Target:
    return Target(token, 1 - teacher_share, _TEACHER_WEIGHT * teacher_share)
