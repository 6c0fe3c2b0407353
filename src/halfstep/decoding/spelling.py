"""Taking the differences that are only spelling out of a reference and a hypothesis."""

import itertools
import re

from halfstep.data.text import english, languages, scripts, spoken
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding import scoring

_ENGLISH_SHORT_FORMS = {
    "mr": "mister",
    "mrs": "missus",
    "dr": "doctor",
    "st": "saint",
    "jr": "junior",
    "ok": "okay",
    "&": "and",
}
_BRITISH_ENDINGS = (
    (re.compile(r"(?<=\w{3})our(?=(s|ed|ing|able|ites?|hood)?\b)"), "or"),
    (re.compile(r"(?<=\w{3}[iy])s(?=(e[sd]?|ing|ations?)\b)"), "z"),
    (re.compile(r"(?<=\w{2}[tb])re(?=s?\b)"), "er"),
)
_AND_IN_A_NUMBER = re.compile(
    r"\b(hundred|thousand|million|dollars?|pounds?|euros?) and (?=\w+teen|\w+ty\b|"
    r"(one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve)\b)"
)
# Hebrew's and Arabic's vowel points, and the stroke that stretches an Arabic word.
_OPTIONAL_MARKS = re.compile("[\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u0652]")
_SAME_LETTERS = str.maketrans(
    {
        "ё": "\u0435",
        "\u3007": "零",
        "ş": "ș",  # Romanian's, as older keyboards have them
        "ţ": "ț",
        "\u064a": "\u06cc",  # Persian's yeh and kaf, as Arabic keyboards have them
        "\u0643": "\u06a9",
        "\u200c": " ",
        "-": " ",
    }
)


def respell(reference: str, hypothesis: str, language: str | None) -> tuple[str, str]:
    """Spell two normalised texts alike wherever they would sound alike.

    That covers numbers, hyphens, compounds written apart, and English's abbreviations and British
    endings. What becomes of the reference does not depend on the hypothesis.
    """
    reference = _plain(reference, language)
    candidates = [
        _spaced_like(reference, _plain(reading, language))
        for reading in _readings(hypothesis, language)
    ]
    return reference, min(candidates, key=lambda text: scoring.word_errors(reference, text))


def _readings(text: str, language: str | None) -> list[str]:
    """List the ways to read a text's digits: "1963" may be a year, a count or four digits."""
    readings = [text, re.sub(r"(?<=\d)[-.,]?(?=\d)", "; ", text)]
    if languages.code(language) == "en":  # which takes no number with a comma for a year
        readings.append(re.sub(r"(?<![\d.,])(\d)(\d{3})(?!\d)", r"\1,\2", text))
    return list(dict.fromkeys(readings))


def _plain(text: str, language: str | None) -> str:
    normaliser = Normaliser(language=language)
    text = normaliser(spoken.spell_numbers(text, language).text)
    text = _OPTIONAL_MARKS.sub("", text).translate(_SAME_LETTERS)
    if languages.code(language) == "en":
        words = english.in_ascii(text).split()
        text = " ".join(_ENGLISH_SHORT_FORMS.get(word, word) for word in words)
        text = re.sub(r"\ba (?=(?:hundred|thousand|million|billion)\b)", "one ", text)
        text = _AND_IN_A_NUMBER.sub(r"\1 ", text)
        for british, american in _BRITISH_ENDINGS:
            text = british.sub(american, text)
    return normaliser.for_scoring(text)


def _spaced_like(reference: str, hypothesis: str) -> str:
    """Take the reference's words wherever a run of errors has the same letters on both sides."""
    words = []
    pairs = scoring.alignment(reference, hypothesis)
    for _, run in itertools.groupby(pairs, lambda pair: pair[0] == pair[1]):
        expected, actual = ([word for word in side if word] for side in zip(*run, strict=True))
        words += expected if "".join(expected) == "".join(actual) else actual
    return scripts.without_optional_spaces(" ".join(words))
