"""Languages: their codes, and telling a few of them from their text."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from halfstep.data.text.icu import icu

_CODES_AND_NAMES = """
    af Afrikaans  am Amharic  ar Arabic  az Azerbaijani  be Belarusian  bg Bulgarian  bs Bosnian
    ca Catalan  cs Czech  cy Welsh  da Danish  de German  el Greek  en English  eo Esperanto
    es Spanish  et Estonian  fa Persian  fi Finnish  fil Filipino  fo Faroese  fr French  ga Irish
    he Hebrew  hi Hindi  hr Croatian  hu Hungarian  hy Armenian  id Indonesian  is Icelandic
    it Italian  ja Japanese  ka Georgian  kk Kazakh  km Khmer  ko Korean  ky Kyrgyz
    lb Luxembourgish  lt Lithuanian  lv Latvian  mk Macedonian  ms Malay  mt Maltese  my Burmese
    nb Norwegian  ne Nepali  nl Dutch  nn Nynorsk  pl Polish  pt Portuguese  ro Romanian  ru Russian
    sk Slovak  sq Albanian  sr Serbian  su Sundanese  sv Swedish  sw Swahili  ta Tamil  th Thai
    tr Turkish  uk Ukrainian  vi Vietnamese  yue Cantonese  zh Chinese
"""
NAMES: dict[str, str] = dict(re.findall(r"(\w+) (\w+)", _CODES_AND_NAMES))
"""The languages whose numbers ICU spells out, by code. For any other it would use English."""

_OTHER_NAMES = """
    arb ar  azj az  cmn zh  ekk et  lvs lv  npi ne  pes fa  swh sw  zsm ms
    chi zh  cze cs  dut nl  fre fr  ger de  gre el  per fa
    farsi fa  iw he  jp ja  mandarin zh  no nb  tagalog fil  tl fil
"""
"""ISO 639-3's codes for standard varieties, the libraries' own codes, and others in use."""
_ALIASES = {name.lower(): language for language, name in NAMES.items()}
_ALIASES |= dict(re.findall(r"(\w+) (\w+)", _OTHER_NAMES))
_LANGUAGE_OF_SCRIPT = {
    "ARMENIAN": "hy",
    "CJK": "zh",
    "GEORGIAN": "ka",
    "GREEK": "el",
    "HANGUL": "ko",
    "HEBREW": "he",
    "KHMER": "km",
    "MYANMAR": "my",
    "TAMIL": "ta",
    "THAI": "th",
}
"""The scripts that one language has nearly to itself, by the first word of a letter's name."""
_ENGLISH_WORDS = """
    the and that with this you have from they his not are it she were which their would there what
    been when your but had has him them it's don't i'm one two three four five seven eight nine
"""
"""Frequent in English, and rare in other languages."""

_SAMPLED_TEXTS = 5000
_MIN_KANA_SHARE = 0.1
_MIN_TURKISH_I_SHARE = 0.01
_MIN_ENGLISH_WORD_SHARE = 0.06
_MAX_FOREIGN_LETTER_SHARE = 0.02


@functools.cache
def code(language: str | None) -> str | None:
    """Turn ``de-AT``, ``DE``, ``deu`` or ``German`` into ``de``. An unknown name is kept."""
    if not language:
        return None
    first = re.split(r"[-_ ]", language.strip().lower().replace("zh-yue", "yue"))[0]
    if re.fullmatch("[a-z]{3}", first) and first not in NAMES:
        first = icu("locale").Locale(first).language
    return _ALIASES.get(first, first)


def describe(language: str) -> str:
    """Name a language in a message, as in ``Turkish (tr)``."""
    name = NAMES.get(code(language) or "")
    return f"{name} ({language})" if name else f"'{language}'"


def guess(texts: Sequence[str]) -> str | None:
    """Give the texts' language if their script, Turkish letters or English words show it."""
    sample = " ".join(texts[:: len(texts) // _SAMPLED_TEXTS + 1])
    letters = Counter(filter(str.isalpha, unicodedata.normalize("NFC", sample)))
    by_script: Counter[str] = Counter()
    for letter, times in letters.items():
        by_script[unicodedata.name(letter, "").partition(" ")[0]] += times
    if not by_script:
        return None

    if by_script["HIRAGANA"] + by_script["KATAKANA"] > _MIN_KANA_SHARE * letters.total():
        return "ja"
    [(script, _)] = by_script.most_common(1)
    if script != "LATIN":
        return _LANGUAGE_OF_SCRIPT.get(script)
    if letters["\u0131"] + letters["İ"] > _MIN_TURKISH_I_SHARE * letters.total():
        return "az" if letters["ə"] + letters["Ə"] else "tr"
    return "en" if _is_english(sample, letters) else None


def _is_english(sample: str, letters: Counter[str]) -> bool:
    foreign_letters = sum(times for letter, times in letters.items() if not letter.isascii())
    if foreign_letters > _MAX_FOREIGN_LETTER_SHARE * letters.total():
        return False
    words = Counter(re.findall(r"[a-z']+", sample.lower()))
    english_words = sum(words[word] for word in set(_ENGLISH_WORDS.split()))
    return english_words > _MIN_ENGLISH_WORD_SHARE * words.total()
