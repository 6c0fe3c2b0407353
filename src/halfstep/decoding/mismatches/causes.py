"""A row of a list with what the model hears in it, and the ways in which the two disagree."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from halfstep.data.corpus.reading import quote
from halfstep.decoding import scoring, spelling
from halfstep.decoding.mismatches.fits import distance

_OTHER_ROW_WITHIN = 0.45
_OTHER_ROW_FEWEST_CHARACTERS = 12
_GRAM_LENGTH = 4
_MOST_ROWS_OF_A_TELLING_GRAM = 200

_FEWEST_WORDS_MISSING = 3
_LEAST_SHARE_MISSING = 0.15
_MOST_OTHER_ERRORS = 0.25


@dataclass(frozen=True)
class Row:
    """An utterance's transcript, and the text that the model hears. Both are normalised."""

    id: str
    text: str
    heard: str
    speaker: str | None = None
    language: str | None = None

    @cached_property
    def respelled(self) -> tuple[str, str]:
        """Both texts, without the differences that are only spelling, as "12" is of "twelve"."""
        return spelling.respell(self.text, self.heard, self.language)


def mismatch(row: Row) -> str:
    """Say that a row's transcript is not that of its audio."""
    heard = quote(row.heard) if row.heard else "no words"
    return f"its transcript {quote(row.text)} does not match its audio: the model hears {heard}"


def missing_passage(row: Row) -> str | None:
    """Describe the words that only one of the texts has, if the model gets the others right."""
    text, heard = row.respelled
    pairs = scoring.alignment(text, heard)
    unwritten = [said for written, said in pairs if said and not written]
    unspoken = [written for written, said in pairs if written and not said]
    passage = max(unwritten, unspoken, key=len)
    other_errors = sum(1 for written, said in pairs if written != said) - len(passage)
    other_words = len(pairs) - len(passage)

    is_long = len(passage) >= _FEWEST_WORDS_MISSING
    is_notable = abs(len(text) - len(heard)) >= _LEAST_SHARE_MISSING * max(len(text), len(heard))
    rest_is_right = other_errors < min(_MOST_OTHER_ERRORS * other_words, len(passage) / 2)
    if not (is_long and is_notable and rest_is_right):
        return None
    words = quote(" ".join(passage))
    if passage is unwritten:
        return f"its transcript does not match its audio: it lacks {words}, which the model hears"
    return f"its transcript does not match its audio: the model does not hear {words}"


def sources(
    rows: Sequence[Row], suspects: Collection[int], named: Collection[int]
) -> dict[int, int]:
    """Find for each suspect the row whose transcript its audio says, among those and the named."""
    rows_by_gram = defaultdict(list)
    for number in sorted({*suspects, *named}):
        for gram in _grams(rows[number].text):
            rows_by_gram[gram].append(number)

    found = {}
    for number in suspects:
        heard = rows[number].heard
        votes: Counter[int] = Counter()
        for gram in _grams(heard):
            if len(rows_by_gram[gram]) <= _MOST_ROWS_OF_A_TELLING_GRAM:
                votes.update(rows_by_gram[gram])
        if not votes or len(heard) < _OTHER_ROW_FEWEST_CHARACTERS:
            continue
        [(other, _)] = votes.most_common(1)
        is_another_text = rows[other].text != rows[number].text
        if is_another_text and distance(rows[other].text, heard) <= _OTHER_ROW_WITHIN:
            found[number] = other
    return found


def _grams(text: str) -> list[str]:
    starts = range(len(text) - _GRAM_LENGTH + 1)
    return sorted({text[start : start + _GRAM_LENGTH] for start in starts})
