"""The words that multiply an amount of money, such as "million", "Mrd." and "k"."""

import math
import re

from halfstep.data.text.spoken import conventions
from halfstep.data.text.spoken.cldr import NumberWords
from halfstep.data.text.spoken.rules import HANGUL, WORD_END, any_of

_MIN_INFLECTED_LENGTH = 5  # a shorter word with an ending is more likely another word
_MAX_ENDING_LENGTH = 4


class Scales:
    """A language's own words, and the English ones that it does not use otherwise.

    Attributes:
        pattern: Matches up to two of them, as in " hundred thousand", or nothing.
    """

    def __init__(self, words: NumberWords) -> None:
        own = conventions.LOCAL_SCALES.get(words.language, {}) | words.scales
        without_stops = {word.rstrip("."): value for word, value in own.items()}
        self._values = conventions.SCALES | without_stops | own
        stems = [word for word in self._values if len(word) >= _MIN_INFLECTED_LENGTH]
        ending = rf"[^\W\d_]{{1,{_MAX_ENDING_LENGTH}}}"
        # The K of "$5 K-Mart" is none, and nor is the start of a Korean word.
        gap = rf"(?:[ -](?![a-z][-&']|[{HANGUL}]{{2}}))?"
        word = rf"{gap}(?:({any_of(self._values)}){WORD_END}|({any_of(stems)}){ending}\b)"
        self._word = re.compile(word, re.IGNORECASE)
        self.pattern = rf"(?i:{word}){{0,2}}"

    def value(self, written: str) -> int:
        """Give the value of a match of ``pattern``."""
        words = [whole or stem for whole, stem in self._word.findall(written)]
        return math.prod(self._values.get(_lower(word), 1) for word in words)

    def differs_from_english(self, written: str) -> bool:
        """Tell whether a match is a letter such as B, which in Turkish is a thousand."""
        word = _lower(written.strip())
        in_english = conventions.SCALES.get(word)
        return len(word) == 1 and in_english not in (None, self.value(written))


def is_also_a_word(written: str) -> bool:
    """Tell whether a match may be the next word of the sentence, as in "$20 grand prize"."""
    return re.fullmatch(" (?:[a-z]|grand)", written, re.IGNORECASE) is not None


def _lower(word: str) -> str:
    """Python gives the small letter of İ, as in Turkish's MİLYON, a second dot."""
    return word.replace("İ", "i").lower()
