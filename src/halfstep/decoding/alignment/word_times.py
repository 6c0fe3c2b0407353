"""From the frames in which a CTC model emits a word's units to the times at which it is said.

A model emits a unit somewhere inside its sound, with a lag of its own. Beside a pause the loudness
shows a word's true edge. Those words give the lag, which then places the edges of the others.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from halfstep.data.audio import loudness
from halfstep.decoding.alignment.frames import LEVELS_PER_FRAME, Frames
from halfstep.decoding.alignment.viterbi import Placed

Seconds = NDArray[np.float64]

MIN_PAUSE_SECONDS = 0.12
"""The closure of a stop consonant is shorter."""
_MAX_LEAD_SECONDS = 0.25
"""How long before its first unit a word may start."""
_MAX_TAIL_SECONDS = 0.4
_MAX_OVERLAP_SECONDS = 0.1
"""How far into a pause a unit may be emitted."""
_USUAL_LEAD_SECONDS = 0.03
_USUAL_TAIL_SECONDS = 0.12
_MIN_MEASURED_EDGES = 10
_MAX_FLUENT_GAP_SECONDS = 0.35
"""Two words whose units are further apart have a pause between them, even if it is not quiet."""
_LENGTHENING_SECONDS = 0.11
"""How much longer a word's last sound is before a pause, which is where tails are measured."""
_FADE_SECONDS = 0.03
"""A word goes on for so long under the noise."""


class WordTimes(NamedTuple):
    """The edges of words, and the room beside them, all in seconds."""

    starts: Seconds
    ends: Seconds
    pauses_before: Seconds
    pauses_after: Seconds
    """Up to the next speech, be that a word or not in the text."""


def locate(
    passages: Sequence[Sequence[Placed]], frames: Frames, is_speech: NDArray[np.bool_]
) -> WordTimes:
    """Time all words of the passages, in their order. ``is_speech`` has an entry for each frame."""
    words = [word for passage in passages for word in passage]
    first_frames = np.array([word.start for word in words])
    end_frames = np.array([word.end for word in words])
    starts_passage = np.zeros(len(words), np.bool_)
    starts_passage[np.cumsum([0, *map(len, passages[:-1])])] = True
    ends_passage = np.roll(starts_passage, -1)

    # Beside a passage, the neighbour is the nearest unit that was heard.
    total = len(is_speech)
    speech = np.concatenate([[-total - 100], np.flatnonzero(is_speech), [2 * total + 100]])
    heard_before = speech[np.searchsorted(speech, first_frames) - 1] + 1
    heard_after = speech[np.searchsorted(speech, end_frames)]
    word_before = np.append(speech[0], end_frames[:-1])
    word_after = np.append(first_frames[1:], speech[-1])
    before = np.where(starts_passage, np.maximum(heard_before, word_before), word_before)
    after = np.where(ends_passage, np.minimum(heard_after, word_after), word_after)

    seconds = frames.frame_seconds
    gaps = _Gaps(frames)
    gaps.calibrate(before * seconds, first_frames * seconds)
    previous_ends, starts = gaps.edges(before * seconds, first_frames * seconds)
    ends, next_starts = gaps.edges(end_frames * seconds, after * seconds)
    return WordTimes(
        starts=np.clip(np.minimum(starts, ends), 0, frames.seconds),
        ends=np.clip(ends, 0, frames.seconds),
        pauses_before=starts - previous_ends,
        pauses_after=next_starts - ends,
    )


class _Gaps:
    """Finds where speech stops and starts between one word's last unit and the next one's first."""

    def __init__(self, frames: Frames) -> None:
        step_seconds = frames.frame_seconds / LEVELS_PER_FRAME
        quiet = loudness.runs(~frames.is_loud(), round(MIN_PAUSE_SECONDS / step_seconds))
        self._quiet_starts = np.concatenate([[-np.inf], quiet.starts * step_seconds, [np.inf]])
        self._quiet_ends = np.concatenate([[-np.inf], quiet.ends * step_seconds, [np.inf]])
        self._lead = _USUAL_LEAD_SECONDS
        self._tail = _USUAL_TAIL_SECONDS

    def calibrate(self, lefts: Seconds, rights: Seconds) -> None:
        """Measure the model's lag at the gaps that are quiet."""
        stops, restarts = self._measured(lefts, rights)
        tails = (stops - lefts)[~np.isnan(stops)]
        leads = (rights - restarts)[~np.isnan(restarts)]
        if min(len(tails), len(leads)) >= _MIN_MEASURED_EDGES:
            self._tail = float(np.median(tails))
            self._lead = float(np.median(leads))

    def edges(self, lefts: Seconds, rights: Seconds) -> tuple[Seconds, Seconds]:
        """Give the time at which speech stops in each gap, and that at which it starts again."""
        stops, restarts = self._measured(lefts, rights)
        is_fluent = (
            np.isnan(stops) & np.isnan(restarts) & (rights - lefts < _MAX_FLUENT_GAP_SECONDS)
        )
        stops = np.where(np.isnan(stops), lefts + self._tail, stops)
        restarts = np.where(np.isnan(restarts), rights - self._lead, restarts)
        is_fluent |= stops > restarts
        boundaries = (stops - _LENGTHENING_SECONDS + restarts) / 2
        return np.where(is_fluent, boundaries, stops), np.where(is_fluent, boundaries, restarts)

    def _measured(self, lefts: Seconds, rights: Seconds) -> tuple[Seconds, Seconds]:
        """Give the start of each gap's first quiet stretch and the end of its last, or else NaN."""
        first = np.searchsorted(self._quiet_ends, lefts + MIN_PAUSE_SECONDS / 2)
        last = np.searchsorted(self._quiet_starts, rights - MIN_PAUSE_SECONDS / 2) - 1
        stops = np.maximum(self._quiet_starts[first] + _FADE_SECONDS, lefts - _MAX_OVERLAP_SECONDS)
        restarts = np.minimum(self._quiet_ends[last], rights + _MAX_OVERLAP_SECONDS)
        has_quiet = first <= last
        return (
            np.where(has_quiet & (stops - lefts <= _MAX_TAIL_SECONDS), stops, np.nan),
            np.where(has_quiet & (rights - restarts <= _MAX_LEAD_SECONDS), restarts, np.nan),
        )
