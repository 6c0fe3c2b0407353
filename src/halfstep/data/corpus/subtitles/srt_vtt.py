"""SRT and WebVTT, which share one reader since files often mix the two.

A malformed time line is named. pysubs2 would take it for text of the cue before it.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from halfstep.data.corpus.reading import quote
from halfstep.data.corpus.records import BadRow
from halfstep.data.corpus.subtitles import markup
from halfstep.data.corpus.subtitles.cues import Cue, Subtitles

SUFFIXES = (".srt", ".vtt")

_ARROW = re.compile(r"[-\u2013\u2014]{1,3} ?(?:>|&gt;)|→")  # as editors and translators leave it
_CLOCK = re.compile(r"\d ?[:\uff1a] ?\d")
_TWO_TIMES = re.compile(r"\d++:\d++:[\d.,]++\W++\d++:\d++:[\d.,]++")
_TIME = re.compile(
    r"(?:(?P<hours>\d{1,4}):(?=[0-5]?\d:))?(?P<minutes>\d{1,4}):(?P<seconds>[0-5]?\d)"
    r"(?:[.,](?P<fraction>\d{1,3}|\d{6})|:(?P<milliseconds>\d{3}))?"
)
_SPACE_IN_TIME = re.compile(r"(?<=[:.,]) | (?=[:.,])")
_NOT_A_CUE = re.compile(r"(?:NOTE|STYLE|REGION|WEBVTT)(?:\s|$)")
_FEWEST_TO_JUDGE = 2
"""Of the cues that must show a habit, for it to count as the file's."""


@dataclass(frozen=True)
class _Block:
    """A time line, with the lines of text below it."""

    line: int
    times: str | None
    """``None`` if a cue's number is followed by text."""
    lines: list[str]


def parse(path: Path, lines: Sequence[str]) -> Subtitles:
    """Read the lines of a file into the cues that have words, in the order of their starts."""
    subtitles = Subtitles(path)
    blocks = list(_blocks([line.strip() for line in lines]))
    texts = [markup.plain_lines(block.lines) for block in blocks]
    if _is_rolling(texts):
        texts = _without_repeated_lines(texts)
        subtitles.notes.append("Lines that roll on into the next cue are taken once.")
    names_are_usual = _is_habit([bool(markup.split_name(text[0])[0]) for text in texts if text])
    if names_are_usual:
        subtitles.notes.append("What comes before a cue's colon is taken as its speaker.")

    cues = {}
    for block, text in zip(blocks, texts, strict=True):
        said = markup.speech(text, markup.voices(block.lines), names_are_usual)
        if not said.text:
            continue
        try:
            start, end = _parse_times(block.times)
            cue = Cue(start, end, said.text, block.line, said.speaker)
        except BadRow as cause:
            subtitles.add_problem(block.line, cause)
        else:
            cues[start, end, said.text] = cue  # styled subtitles repeat a cue for its shadow
    subtitles.cues = sorted(cues.values(), key=lambda cue: cue.start)

    if _stay_on_screen(subtitles.cues):
        subtitles.cues = _ended_by_next(subtitles.cues)
        subtitles.notes.append("Cues that stay on screen end where the next begins.")
    return subtitles


def _blocks(lines: Sequence[str]) -> Iterator[_Block]:
    """Cut a file at its time lines. Blank lines cannot be relied on, inside cues or between."""
    is_vtt = any(line.startswith("WEBVTT") for line in lines[:3])
    block = None
    for at, line in enumerate(lines):
        follows_blank = at == 0 or not lines[at - 1]
        is_times = _is_time_line(line)
        if is_times or (is_vtt and follows_blank and _NOT_A_CUE.match(line)):
            if block:
                yield block
            block = _Block(at + 1, line, []) if is_times else None
        elif not line or _is_identifier(lines, at, is_vtt):
            continue
        elif follows_blank and line.isdecimal() and any(lines[at + 1 : at + 2]) and not is_vtt:
            if block:
                yield block
            block = _Block(at + 2, None, [])
        elif block:
            block.lines.append(line)
    if block:
        yield block


def _is_time_line(line: str) -> bool:
    """Tell whether a line is meant to give times, even if it does not give them well."""
    has_arrow_and_clock = _ARROW.search(line) and _CLOCK.search(line)
    begins_with_time = any(map(str.isdecimal, line[:2]))
    is_plain = "-->" in line or begins_with_time
    return bool((has_arrow_and_clock and is_plain) or _TWO_TIMES.fullmatch(line))


def _is_identifier(lines: Sequence[str], at: int, is_vtt: bool) -> bool:
    """Tell whether a line is the number or the name of the cue that follows it."""
    following = [*lines[at + 1 : at + 3], "", ""]
    follows_blank = at == 0 or not lines[at - 1]
    if _is_time_line(following[0]):
        is_only_text = at > 0 and _is_time_line(lines[at - 1])
        return not is_only_text and (lines[at].isdecimal() or (is_vtt and follows_blank))
    is_double_spaced = follows_blank and not following[0] and _is_time_line(following[1])
    return is_double_spaced and lines[at].isdecimal()


def _parse_times(line: str | None) -> tuple[float, float]:
    if line is None:
        raise BadRow("the cue has no line of times")
    sides = _ARROW.split(_SPACE_IN_TIME.sub("", line.replace("\uff1a", ":")), maxsplit=1)
    if len(sides) < 2 or not sides[0].split() or not sides[1].split():
        raise BadRow(f"{quote(line)} is not like '00:01:02,500 --> 00:01:04,000'")
    # A cue's number may come before the start, and its position after the end.
    return _parse_time(sides[0].split()[-1]), _parse_time(sides[1].split()[0])


def _parse_time(written: str) -> float:
    match = _TIME.fullmatch(written)
    if match is None:
        raise BadRow(f"{quote(written)} is not a time like 00:01:02,500")
    minutes = 60 * int(match["hours"] or 0) + int(match["minutes"])
    seconds = 60 * minutes + int(match["seconds"])
    return float(f"{seconds}.{match['fraction'] or match['milliseconds'] or 0}")


def _is_habit(cases: Sequence[bool], share: float = 0.5) -> bool:
    count = cases.count(True)
    return count >= _FEWEST_TO_JUDGE and count > share * len(cases)


def _is_rolling(texts: Sequence[list[str]]) -> bool:
    """Tell whether cues begin with the lines that the one before ends with, as YouTube's do."""
    pairs = [pair for pair in itertools.pairwise(texts) if len(pair[0]) > 1 or len(pair[1]) > 1]
    return _is_habit([_lines_repeated(*pair) > 0 for pair in pairs])


def _lines_repeated(earlier: list[str], later: list[str]) -> int:
    longest = min(len(earlier), len(later))
    return next((n for n in range(longest, 0, -1) if earlier[-n:] == later[:n]), 0)


def _without_repeated_lines(texts: Sequence[list[str]]) -> list[list[str]]:
    pairs = itertools.pairwise([[], *texts])
    return [later[_lines_repeated(earlier, later) :] for earlier, later in pairs]


def _stay_on_screen(cues: Sequence[Cue]) -> bool:
    """Tell whether most cues overlap the next, which people's turns do not."""
    return _is_habit(
        [
            earlier.end > later.start and earlier.speaker == later.speaker
            for earlier, later in itertools.pairwise(cues)
        ]
    )


def _ended_by_next(cues: Sequence[Cue]) -> list[Cue]:
    ended = [
        replace(earlier, end=later.start) if earlier.start < later.start < earlier.end else earlier
        for earlier, later in itertools.pairwise(cues)
    ]
    return [*ended, cues[-1]]
