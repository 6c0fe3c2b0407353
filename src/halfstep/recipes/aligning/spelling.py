"""The ways in which a written word may be read aloud, in a CTC model's classes."""

import itertools
import re

from halfstep.data.text import english, languages, scripts, spoken
from halfstep.decoding.alignment.viterbi import Spellings
from halfstep.recipes.common.ctc import CtcRecogniser

_MAX_SPELLINGS = 8
_MAX_CLASSES = 200
"""No word has more. It would be a web address, or data that has strayed into the text."""
_MAX_DIGITS_READ_SINGLY = 12
_YEAR = re.compile(r"(?<![\d,.])[1-9]\d{2,3}(?![,.]?\d)")
_BEFORE_TENS = re.compile(r"\b(hundred|thousand),? (?=[a-z-]+(?: [a-z]+)?\W*$)(?!\w+ hundred)")


class Speller:
    """Spells words for a model, and remembers them."""

    def __init__(
        self, recogniser: CtcRecogniser, language: str | None, drops_accents: bool = True
    ) -> None:
        self._recogniser = recogniser
        self._silent_classes = recogniser.silent_classes
        self._language = language
        self._drops_accents = drops_accents
        self._known: dict[str, Spellings] = {}

    def __call__(self, word: str) -> Spellings:
        """Give a word's sequences of classes, the likeliest first. It may have none."""
        if word not in self._known:
            spellings = [each for text in self._readings(word) for each in self._spell(text)]
            usable = [each for each in spellings if 0 < len(each) <= _MAX_CLASSES]
            self._known[word] = tuple(dict.fromkeys(usable))[:_MAX_SPELLINGS]
        return self._known[word]

    def _readings(self, word: str) -> list[str]:
        """Give the word, and what it may stand for if it is a number or an abbreviation."""
        forms = [word]
        is_english = languages.code(self._language) == "en"
        if is_english:
            forms.append(_YEAR.sub(_in_pairs, word))
            forms.append(_YEAR.sub(lambda year: f"{int(year[0]):,}", word))
        if len(re.findall(r"\d", word)) <= _MAX_DIGITS_READ_SINGLY:
            forms.append(re.sub(r"\d", r" \g<0> ", word))
        readings = [spoken.spell_numbers(form, self._language).text for form in forms]
        if is_english:
            readings += [_BEFORE_TENS.sub(r"\1 and ", reading) for reading in readings]
            readings.append(english.spell_abbreviations(readings[0].lower()))
        return list(dict.fromkeys([*readings, word]))

    def _spell(self, text: str) -> list[tuple[int, ...]]:
        """Spell a text of one or more words, without the classes that only part them."""
        normaliser = self._recogniser.normaliser
        parts = [self._spell_word(part) for part in normaliser.lower(normaliser(text)).split()]
        spellings = []
        for choice in itertools.islice(itertools.product(*parts), _MAX_SPELLINGS):
            classes = itertools.chain.from_iterable(choice)
            spellings.append(tuple(each for each in classes if each not in self._silent_classes))
        return spellings

    def _spell_word(self, word: str) -> list[tuple[int, ...]]:
        """Spell a normalised word as it is, or else in parts, or else without its accents."""
        sequences = self._recogniser.spell(word).sequences
        if sequences:
            return [tuple(sequence) for sequence in sequences]
        simpler_forms = [
            word.replace("-", " "),
            word.replace("'", ""),
            " ".join(scripts.tokens(word)),
            english.in_ascii(word) if self._drops_accents else word,
        ]
        simpler = next((form for form in simpler_forms if form != word), None)
        return self._spell(simpler) if simpler else []


def _in_pairs(year: re.Match[str]) -> str:
    """Write a number as years and rooms are read: 14 55, 19 oh 5, 18 hundred."""
    hundreds, rest = divmod(int(year[0]), 100)
    if not rest:
        return f"{hundreds} hundred"
    return f"{hundreds} oh {rest}" if rest < 10 else f"{hundreds} {rest}"
