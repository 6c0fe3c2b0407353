"""How a voice reads text, where that may not be as the user does, and how well it is understood."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from halfstep.data.corpus.records import Utterance
from halfstep.data.text import languages, scripts, spoken
from halfstep.data.text.normaliser import VERSION
from halfstep.data.text.symbols import UNKNOWN_LANGUAGE, Symbols
from halfstep.decoding import scoring
from halfstep.recipes.common import normalising
from halfstep.recipes.common.options import TextOptions
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import warn

_FEW_WORDS = 20
_FEW_WORDS_BESIDE_DIGITS = 4  # which a wrong guess would have trained as English words
_DOUBTS_SHOWN = 5
_WORD_WITH_A_DIGIT = re.compile(r"[^\W\d]{1,20}\d")
_MAX_SHARE_WITH_A_DIGIT = 0.2


def settle(start: Symbols, utterances: Sequence[Utterance], options: TextOptions) -> Symbols:
    """Give ``start`` the current rules and a language, for a new run. Its table stays as it is."""
    symbols = replace(
        start, version=VERSION, normalise=start.normalise and not options.no_normalise
    )
    symbols = replace(symbols, language=_language(symbols, utterances, options))
    texts = [utterance.text for utterance in utterances]
    without_phones = [symbols.without_phones(text) for text in texts]
    normalising.say_tags(symbols.normaliser, without_phones, "are not trained on")
    normalising.warn_if_case_matters(symbols.normaliser, without_phones)
    _warn_if_digits_are_tones(symbols, without_phones)
    warn_about_numbers(symbols, map(symbols.spell_numbers, texts))
    return symbols


def warn_about_numbers(symbols: Symbols, readings: Iterable[spoken.Spoken]) -> None:
    """Say how doubtful numbers were read, and why digits were not spelled out if some are left."""
    doubts: dict[str, None] = {}
    has_digits = False
    for reading in readings:
        doubts |= dict.fromkeys(reading.doubts)
        has_digits = has_digits or spoken.has_digits(symbols.without_phones(reading.text))
    if doubts:
        shown = "; ".join(list(doubts)[:_DOUBTS_SHOWN])
        more = f"; and {len(doubts) - _DOUBTS_SHOWN:,} more" if len(doubts) > _DOUBTS_SHOWN else ""
        warn(f"Some numbers have several readings: {shown}{more}. For another, write it in words.")

    if not has_digits or symbols.espeak or not symbols.normalise:
        return
    if symbols.language == UNKNOWN_LANGUAGE:
        warn("The language is not known, so digits are not spelled out. Give --language.")
    elif not spoken.has_number_words(symbols.language):
        warn(
            f"halfstep has no number words for {languages.describe(symbols.language)}, so digits "
            "are not spelled out. Write numbers in words."
        )


def _warn_if_digits_are_tones(symbols: Symbols, texts: Sequence[str]) -> None:
    """Point to ``--no-normalise`` if the digits of words such as "AH0" would become numbers."""
    words = [word for text in texts for word in text.split()]
    numbered = [word for word in words if _WORD_WITH_A_DIGIT.fullmatch(word)]
    if len(numbered) <= _MAX_SHARE_WITH_A_DIGIT * len(words):
        return
    said = symbols.spell_numbers(numbered[0]).text
    if not spoken.has_digits(said):
        warn(
            f"Many words end in a digit, which is read as a number: {numbered[0]} becomes "
            f"'{said}'. If the digits are tones or stresses, give --no-normalise."
        )


def _language(start: Symbols, utterances: Sequence[Utterance], options: TextOptions) -> str:
    """Give ``--language``, the list's, or the model's unless that is English; or else a guess."""
    given = options.language or normalising.listed_language(utterances)
    if given:
        return given
    if start.language not in ("en", UNKNOWN_LANGUAGE):
        return start.language

    texts = [start.without_phones(utterance.text) for utterance in utterances]
    language = languages.guess(texts)
    if language is None and start.language == "en" and _may_be_english(texts):
        language = "en"
    if language:
        normalising.say_guess(language)
        return language
    if start.espeak:
        raise UsageError(
            "The text is not English. Give espeak-ng its language, as in --language de."
        )
    warn("The text is not English, it seems. Give its --language to have numbers spelled out.")
    return UNKNOWN_LANGUAGE


def _may_be_english(texts: Sequence[str]) -> bool:
    """Tell whether the texts are in ASCII, with too few words to judge them by."""
    text = " ".join(texts).lower()
    limit = _FEW_WORDS_BESIDE_DIGITS if spoken.has_digits(text) else _FEW_WORDS
    return text.isascii() and len(set(re.findall("[a-z']+", text))) < limit


def error_rates(text_pairs: Sequence[tuple[str, str]], symbols: Symbols) -> dict[str, float]:
    """Score what a recogniser heard of a voice. Each pair is a text and that transcript."""
    if not text_pairs:
        return {}
    pairs = [
        (_comparable(text, symbols), _comparable(heard, symbols)) for text, heard in text_pairs
    ]
    by_characters = scripts.is_mostly_unspaced(reference for reference, _ in pairs)
    return scoring.error_rates(scoring.count_errors(pairs, by_characters), by_characters)


def _comparable(text: str, symbols: Symbols) -> str:
    """Spell a text out as the synthesizer would, and drop its case and punctuation."""
    cleaned = symbols.clean(text).replace("-", " ")
    return replace(symbols.normaliser, is_on=True).for_scoring(cleaned)
