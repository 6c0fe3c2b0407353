"""Finding the speech in a recording, since a decoder invents words for any other sound."""

import importlib.util
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from halfstep.data.audio import Floats, activity
from halfstep.data.audio.activity import FRAMES_PER_SECOND, Mask
from halfstep.runtime.system.console import warn
from halfstep.runtime.system.extras import install_command

_MARGIN_FRAMES = 50
"""Kept on both sides of speech. So it takes a pause of twice this to end a phrase."""
_VOICE_SLACK_FRAMES = 5
_MIN_SKIPPED_SECONDS = 1.0
"""Less, beside speech, is the usual clicks and breaths."""


@dataclass(frozen=True)
class Phrase:
    """Speech without a long pause."""

    start: float
    """In seconds of the recording."""
    samples: Floats
    is_speech: Mask
    """``(frames,)``"""


def phrases(
    windows: Iterable[tuple[float, Floats]], sample_rate: int, voices_only: bool
) -> Iterator[Phrase]:
    """Yield the phrases of a recording's windows, each of which comes with its start in seconds.

    Silence and steady noise are always skipped. With ``voices_only`` so are music and other
    sounds, and at the end it is said how much of those there was.
    """
    if voices_only and not all(map(importlib.util.find_spec, ("silero_vad", "onnxruntime"))):
        remedy = install_command("silero-vad onnxruntime")
        warn(f"Without a voice detector, music or noises may be written as words. Run: {remedy}")
        voices_only = False

    hop = sample_rate // FRAMES_PER_SECOND
    skipped_frames = 0
    has_speech = False
    for window_start, samples in windows:
        is_sound = activity.sound(samples, sample_rate)
        is_voice = activity.voice(samples, sample_rate) if voices_only else is_sound
        # The level has the sharper edges.
        is_speech = is_sound & activity.widened(is_voice, _VOICE_SLACK_FRAMES)
        is_kept = activity.widened(is_voice, _MARGIN_FRAMES)
        skipped_frames += int((is_sound & ~is_kept).sum())
        for start, end in activity.runs(is_kept):
            has_speech = True
            yield Phrase(
                start=window_start + start / FRAMES_PER_SECOND,
                samples=samples[start * hop : end * hop],
                is_speech=is_speech[start:end],
            )

    skipped_seconds = skipped_frames / FRAMES_PER_SECOND
    if skipped_seconds >= _MIN_SKIPPED_SECONDS or (skipped_frames and not has_speech):
        warn(
            f"No speech was heard in {skipped_seconds:.1f} s of sound, which is skipped. If that "
            "is singing or an unusual voice, give --no-vad."
        )
