"""Planning which clips share a window, and where in it each of them starts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_FULL_SHARE = 0.7
"""Of the joined windows. The others end earlier, as a recording's last one does."""
_LEAST_FILL = 0.3
_LEAST_CUT_OFF = 0.03
"""The share of a window that a clip must have left, to be begun and cut off by its end."""
_MEAN_PAUSE = 0.012
_LONG_PAUSE = 0.15
"""Both are shares of the window: 0.36 s and 4.5 s of 30."""
_LONG_PAUSE_SHARE = 0.05
_TIMESTAMPS_PER_CLIP = 2
_PREVIOUS_CLIPS = 16


class Segment(NamedTuple):
    """What planning needs to know of a clip. Lengths and times are in samples."""

    length: int
    tokens: int
    """Those of its text. A clip without any is never joined."""
    prompt: tuple[int, ...]
    """Only clips of one language and task are joined."""
    recording: str = ""
    """Names the recording that it is a part of, if it is."""
    start: int = 0
    group: tuple[int, ...] = ()
    """Only clips of one group are joined: of one corpus of a mix, and close together in a shard."""


class Window(NamedTuple):
    """Clips that are trained on as one example. They are given by their indices."""

    clips: tuple[int, ...]
    starts: tuple[int, ...]
    length: int
    is_cut_off: bool
    """Whether the last clip goes on past the window's end."""
    previous: tuple[int, ...]
    """The clips whose texts come before it."""


def plan(
    segments: Sequence[Segment],
    most_samples: int,
    most_tokens: int,
    single_share: float,
    rng: np.random.Generator,
) -> list[Window]:
    """Put each clip whole into one window. A recording's parts keep their order and their gaps.

    ``single_share`` of the audio stays in clips of its own, as a voice detector would give them.
    """
    by_prompt: dict[tuple[int, ...], list[int]] = {}
    windows = []
    for index in rng.permutation(len(segments)).tolist():
        if segments[index].tokens:
            by_prompt.setdefault(segments[index].prompt + segments[index].group, []).append(index)
        else:
            windows.append(Window((index,), (0,), segments[index].length, False, ()))

    planner = _Planner(segments, most_samples, most_tokens, single_share, rng)
    for order in by_prompt.values():
        order.sort(key=lambda index: (segments[index].recording, segments[index].start))
        windows += planner.divide(order)
    return windows


class _Planner(NamedTuple):
    segments: Sequence[Segment]
    most_samples: int
    most_tokens: int
    single_share: float
    rng: np.random.Generator

    def divide(self, order: list[int]) -> list[Window]:
        """Go through clips of one prompt, and join them whenever enough have stayed single."""
        windows = []
        single_samples = 0
        all_samples = 0
        place = 0
        while place < len(order):
            is_single = single_samples <= self.single_share * all_samples
            window = self._window_from(order, place, 0 if is_single else self._draw_limit())
            windows.append(window)
            whole_clips = window.clips[:-1] if window.is_cut_off else window.clips
            samples = sum(self.segments[index].length for index in whole_clips)
            all_samples += samples
            if is_single:
                single_samples += samples
            place += len(whole_clips)
        return windows

    def _window_from(self, order: list[int], place: int, limit: int) -> Window:
        """Take the clip at ``place``, and those after it that end within ``limit`` samples."""
        clips = [order[place]]
        starts = [0]
        last = self.segments[order[place]]
        end = last.length
        tokens = last.tokens + _TIMESTAMPS_PER_CLIP
        is_cut_off = False
        for next_place in range(place + 1, len(order)):
            segment = self.segments[order[next_place]]
            start = end + self._gap(last, segment)
            tokens += segment.tokens + _TIMESTAMPS_PER_CLIP
            if start < end or tokens > self.most_tokens:
                break
            is_past_the_limit = start + segment.length > limit
            has_room = limit == self.most_samples and start < (1 - _LEAST_CUT_OFF) * limit
            if is_past_the_limit and not has_room:
                break
            clips.append(order[next_place])
            starts.append(start)
            last = segment
            end = min(start + segment.length, limit)
            if is_past_the_limit:
                is_cut_off = True
                break
        previous = order[max(place - _PREVIOUS_CLIPS, 0) : place]
        return Window(tuple(clips), tuple(starts), end, is_cut_off, tuple(previous))

    def _gap(self, last: Segment, segment: Segment) -> int:
        """Give the samples between two clips, which are under 0 if they overlap in a recording."""
        if segment.recording and segment.recording == last.recording:
            gap = segment.start - last.start - last.length
            is_only_rounding = -self.most_samples // 1000 < gap < 0
            return 0 if is_only_rounding else gap
        if self.rng.random() < _LONG_PAUSE_SHARE:
            return int(self.rng.uniform(0, _LONG_PAUSE) * self.most_samples)
        return int(self.rng.exponential(_MEAN_PAUSE) * self.most_samples)

    def _draw_limit(self) -> int:
        if self.rng.random() < _FULL_SHARE:
            return self.most_samples
        return int(self.rng.uniform(_LEAST_FILL, 1) * self.most_samples)
