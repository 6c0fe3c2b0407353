"""Deciding which transcripts to name, and when the model is too weak to say."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

from halfstep.decoding.mismatches import causes, shifts
from halfstep.decoding.mismatches.causes import Row
from halfstep.decoding.mismatches.fits import Decoys, distance, text_fit

_WRONG_BELOW = 0.22
"""About 99 in 100 texts of other audio have a lower fit, of either kind."""
_CLEAR_FROM = 0.35
_SAME_TEXT_WITHIN = 0.25
"""A distance at which no decoys are needed."""

_FEWEST_ROWS_TO_DOUBT_THE_MODEL = 5
_LEAST_SHARE_TO_DOUBT_THE_MODEL = 0.03
_LEAST_SHARE_CLEAR = 0.1
_CHANCE_FIT = 0.03
_TWO_SIGMAS_OF_A_CHANCE_FIT = 0.2
_SPEAKERS_SHOWN = 10


@dataclass
class Findings:
    """What is wrong with a list."""

    causes: dict[int, str] = field(default_factory=dict)
    """By the number of each row that is named."""
    notes: list[str] = field(default_factory=list)
    """Sentences on several rows at once."""
    unjudged: list[int] = field(default_factory=list)
    """The rows that do not fit, where that may as well be the model's fault."""
    hardly_any_fits: bool = False


LikelihoodFits = Callable[[Sequence[int]], Mapping[int, float]]
"""Runs the model again on some rows, and gives the fit of each for which it has a likelihood."""


def judge(rows: Sequence[Row], likelihood_fits: LikelihoodFits) -> Findings:
    """Find the rows whose transcript is that of other audio, or lacks or adds a passage."""
    findings = Findings()
    _name_shifted(rows, findings)
    fits = _text_fits(rows, skipped=findings.causes)
    clear = [number for number, fit in fits.items() if fit >= _CLEAR_FROM]
    misheard = [number for number, fit in fits.items() if fit < _WRONG_BELOW]
    fits.update(likelihood_fits(misheard))
    suspects = {number for number in misheard if fits[number] < _WRONG_BELOW}

    sources = causes.sources(rows, suspects, named=findings.causes)
    for number, other in sources.items():
        cause = causes.mismatch(rows[number])
        findings.causes[number] = f"{cause}, which is like the text of {rows[other].id}"

    unexplained = suspects - sources.keys()
    hears_little = len(clear) < _LEAST_SHARE_CLEAR * len(rows)
    enough_to_tell = max(len(rows) / 2, _FEWEST_ROWS_TO_DOUBT_THE_MODEL)
    findings.hardly_any_fits = hears_little and len(unexplained) >= enough_to_tell
    if findings.hardly_any_fits:
        findings.unjudged = sorted(unexplained)
        return findings

    doubted = _where_the_model_is_weak(rows, fits, unexplained)
    for number in fits.keys() - sources.keys() - doubted:
        passage = causes.missing_passage(rows[number])
        if passage or number in suspects:
            findings.causes[number] = passage or causes.mismatch(rows[number])
    findings.unjudged = sorted(doubted)
    if doubted:
        findings.notes.append(_unjudged_note([rows[number] for number in findings.unjudged]))
    return findings


def _name_shifted(rows: Sequence[Row], findings: Findings) -> None:
    for shift in shifts.find([row.text for row in rows], [row.heard for row in rows]):
        count = abs(shift.offset)
        amount = "one row" if count == 1 else f"{count} rows"
        cause = f"the texts are shifted {'down' if shift.offset > 0 else 'up'} by {amount}"
        findings.notes.append(
            f"From {rows[shift.rows[0]].id} to {rows[shift.rows[-1]].id}, {cause}. Look for a line "
            "too many or too few where that begins."
        )
        for number in shift.rows:
            findings.causes[number] = f"{causes.mismatch(rows[number])}; {cause}"


def _text_fits(rows: Sequence[Row], skipped: Container[int]) -> dict[int, float]:
    decoys = Decoys(row.text for row in rows)
    fits = {}
    for number, row in enumerate(rows):
        if number in skipped:
            continue
        text, heard = row.respelled
        is_same = distance(text, heard) <= _SAME_TEXT_WITHIN
        fits[number] = 1.0 if is_same else text_fit(text, heard, decoys.like(row.text))
    return fits


def _where_the_model_is_weak(
    rows: Sequence[Row], fits: Mapping[int, float], suspects: set[int]
) -> set[int]:
    """Give the suspects of those speakers, or of the list, where they may well be right.

    Wrong transcripts fit as the decoys do. If there are many suspects, and together they fit
    better than that, they are right ones of which the model hears only a little.
    """
    by_speaker = defaultdict(set)
    for number in fits:
        by_speaker[rows[number].speaker].add(number)

    def is_weak(group: set[int]) -> bool:
        own = [fits[number] for number in group & suspects]
        if len(own) < max(
            _FEWEST_ROWS_TO_DOUBT_THE_MODEL, _LEAST_SHARE_TO_DOUBT_THE_MODEL * len(group)
        ):
            return False
        margin = _TWO_SIGMAS_OF_A_CHANCE_FIT / math.sqrt(len(own))
        return statistics.median(own) > _CHANCE_FIT + margin

    weak = set().union(*filter(is_weak, by_speaker.values()))
    return suspects if is_weak(set(fits) - weak) else suspects & weak


def _unjudged_note(rows: Sequence[Row]) -> str:
    speakers = Counter(row.speaker for row in rows if row.speaker)
    names = ", ".join(name for name, _ in speakers.most_common(_SPEAKERS_SHOWN))
    whose = f", most of them by {names}" if names else ""
    return (
        f"The model is too weak on this speech to judge {len(rows):,} transcript(s){whose}. A "
        "better model can, such as one that is fine-tuned on a part of this data."
    )
