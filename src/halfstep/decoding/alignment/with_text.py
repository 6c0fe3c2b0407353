"""From a model's frames and a text to segments, with an account of all that is left out."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from halfstep.data.text import written
from halfstep.data.text.written import Break, WrittenWord
from halfstep.decoding.alignment import doubts, segments, word_times
from halfstep.decoding.alignment.aligner import Aligner
from halfstep.decoding.alignment.frames import Frames
from halfstep.decoding.alignment.outcome import LeftOut, NoMatch, Outcome
from halfstep.decoding.alignment.segments import AlignedWord
from halfstep.decoding.alignment.viterbi import Spellings

_MIN_MATCHED_SHARE = 0.25
"""Of the text or of the speech, whichever is less."""
_SURE_PASSAGE_UNITS = 200
_MIN_REPORTED_UNITS = 4


def align(
    frames: Frames,
    words: Sequence[WrittenWord],
    spellings: Sequence[Spellings],
    max_seconds: float,
    min_confidence: float,
) -> Outcome:
    """Cut a recording and its text into segments, or raise ``NoMatch``."""
    aligner = Aligner(frames, spellings, [word.break_after for word in words])
    if not len(aligner.heard_frames):
        raise NoMatch("the model hears no speech in it")
    passages = list(filter(doubts.is_convincing, _timed_passages(aligner, frames, words)))
    parts = [
        part
        for passage in doubts.without_doubtful_words(passages)
        for part in segments.cut(passage, max_seconds)
    ]
    seconds = frames.seconds
    candidates = [(part, segments.segment_of(part, seconds)) for part in parts]
    sure = [(part, segment) for part, segment in candidates if segment.confidence >= min_confidence]

    written_units = sum(len(spelling[0]) for spelling in spellings if spelling)
    if not parts or _is_by_chance(passages, min(written_units, len(aligner.heard_frames))):
        raise NoMatch(
            "its audio does not match its text. Check that they belong together, and that the "
            "model (--model) knows their language"
        )
    if not sure:
        raise NoMatch(f"no segment has a confidence of {min_confidence:g}. Lower --min-confidence")

    outcome = Outcome(segments=[segment for _, segment in sure])
    kept_words = [range(part[0].index, part[-1].index + 1) for part, _ in sure]
    heard_times = aligner.heard_frames.astype(np.float64) * frames.frame_seconds
    outcome.left_out += _left_out(outcome, kept_words, words, spellings, heard_times)
    return outcome


def _is_by_chance(passages: Sequence[Sequence[AlignedWord]], possible_units: int) -> bool:
    """Tell whether no more is matched than another text would match too."""
    lengths = [sum(word.units for word in passage) for passage in passages]
    return max(lengths) < _SURE_PASSAGE_UNITS and sum(lengths) < _MIN_MATCHED_SHARE * possible_units


def _timed_passages(
    aligner: Aligner, frames: Frames, words: Sequence[WrittenWord]
) -> list[list[AlignedWord]]:
    passages = aligner.passages()
    if not passages:
        return []
    breaks = [Break.SENTENCE, *(word.break_after for word in words)]
    times = word_times.locate(passages, frames, aligner.is_speech)
    rows = zip(*(column.tolist() for column in times), strict=True)
    return [
        [
            AlignedWord(
                index=placed.word,
                written=words[placed.word],
                break_before=breaks[placed.word],
                start=start,
                end=end,
                pause_before=pause_before,
                pause_after=pause_after,
                units=placed.units,
                cost=placed.cost,
                cost_after=placed.cost_after,
            )
            for placed, (start, end, pause_before, pause_after) in zip(passage, rows, strict=False)
        ]
        for passage in passages
    ]


def _left_out(
    outcome: Outcome,
    kept_words: Sequence[range],
    words: Sequence[WrittenWord],
    spellings: Sequence[Spellings],
    heard_times: NDArray[np.float64],
) -> Iterator[LeftOut]:
    """Describe the text and the speech between each two segments, and beyond the outer ones."""
    firsts = [0, *(kept.stop for kept in kept_words)]
    ends = [*(kept.start for kept in kept_words), len(words)]
    start_times = [0.0, *(segment.end for segment in outcome.segments)]
    end_times = [*(segment.start for segment in outcome.segments), math.inf]
    for first, end, *times in zip(firsts, ends, start_times, end_times, strict=True):
        heard = heard_times[slice(*np.searchsorted(heard_times, times))].tolist()
        has_speech = len(heard) >= _MIN_REPORTED_UNITS
        if first == end:
            if has_speech:
                yield LeftOut("speech that is not in the text", heard[0], heard[-1])
            continue
        unspelled = [words[index].bare for index in range(first, end) if not spellings[index]]
        if not has_speech:
            cause = "text that is not spoken"
            heard = [times[0]]
        elif unspelled:
            cause = f"the model cannot spell '{unspelled[0]}'"
        else:
            cause = "text and speech that differ"
        text = written.text_of(words[first:end])
        yield LeftOut(cause, heard[0], heard[-1], text, words[first].line)
