"""Choosing the normaliser of a run or of a command, and saying what it does to the user's text."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, Protocol

from halfstep.data.corpus.columns import UtteranceColumns, values_of
from halfstep.data.corpus.index.memory import remembered, remembered_strings
from halfstep.data.text import languages, tags
from halfstep.data.text.normaliser import Case, Normaliser, usual_case
from halfstep.engine.options import RunOptions
from halfstep.recipes.common.options import TextOptions
from halfstep.runtime.system.console import say, warn

_SAMPLED_TEXTS = 5000
_MAX_CODE_LENGTH = 3
_CAPITAL_INSIDE_A_WORD = re.compile(r"[a-z][*~}{<>|&$]?[A-Z]|[A-Za-z][*}{][a-z]|[a-z]~")
_MAX_SHARE_WITH_INNER_CAPITALS = 0.1


class Row(Protocol):
    """An utterance, or a line of a text."""

    @property
    def text(self) -> str:
        """As it is written."""

    @property
    def language(self) -> str | None:
        """As its list names it."""


def text_flags(options: RunOptions) -> TextOptions:
    """Give the flags about text, or their defaults for a user's recipe that has none."""
    return options if isinstance(options, TextOptions) else TextOptions()


def for_training(
    options: TextOptions,
    utterances: Sequence[Row],
    stored: Normaliser,
    is_resumed: bool,
    fate_of_tags: str = "are neither trained on nor scored",
) -> Normaliser:
    """Give a run's normaliser. A resumed run keeps ``stored``.

    A new run has the current rules. It takes from ``stored`` only its case, and that it is off.
    """
    if is_resumed:
        return replace(stored, overrides_rows=options.text_language is not None)
    start = Normaliser(case=stored.case, is_on=stored.is_on and not options.no_normalise)

    def choose() -> dict[str, Any]:
        texts = _column(utterances, "text")
        normaliser = with_language(start, options.text_language, utterances)
        say_tags(normaliser, texts, fate_of_tags)
        warn_if_case_matters(normaliser, texts)
        return asdict(normaliser)

    settings = (start, options.text_language, fate_of_tags)
    return Normaliser(**remembered(utterances, "normaliser", settings, choose))


def case_of(utterances: Sequence[Row]) -> Case:
    """Give the case that a new model's texts are normalised to."""
    return remembered(utterances, "case", (), lambda: usual_case(_column(utterances, "text")))


def normalised_texts(
    utterances: Sequence[Row],
    normaliser: Normaliser,
    normalise: Callable[[str, Normaliser], str] | None = None,
    settings: object = (),
) -> Sequence[str]:
    """Normalise each text by the rules of its language.

    ``normalise`` does that instead of the normaliser alone, and depends on ``settings``.
    """

    def compute() -> Iterator[str]:
        texts = _column(utterances, "text")
        normalisers = map(functools.cache(normaliser.for_row), _column(utterances, "language"))
        if normalise:
            return map(normalise, texts, normalisers)
        return map(Normaliser.__call__, normalisers, texts)

    return remembered_strings(utterances, "texts", (normaliser, settings), compute)


def _column(utterances: Sequence[Row], name: str) -> Sequence[Any]:
    if isinstance(utterances, UtteranceColumns):
        return values_of(utterances, name)
    return [getattr(utterance, name) for utterance in utterances]


def for_scoring(options: RunOptions, utterances: Sequence[Row], stored: Normaliser) -> Normaliser:
    """Give a model's normaliser as a command's flags change it, and list the references' tags."""
    flags = text_flags(options)
    normaliser = replace(stored, is_on=stored.is_on and not flags.no_normalise)
    if flags.text_language or stored.language is None:
        normaliser = with_language(normaliser, flags.text_language, utterances)
    say_tags(normaliser, [utterance.text for utterance in utterances], "are not scored")
    return normaliser


def with_language(
    normaliser: Normaliser, flag: str | None, utterances: Sequence[Row]
) -> Normaliser:
    """Set the language: that of ``--language``, or the list's most frequent one, or a guess."""
    if flag:
        if len(languages.code(flag) or "") > _MAX_CODE_LENGTH:
            warn(f"The text rules know no language named '{flag}'. They take any code, such as tr.")
        return replace(normaliser, language=flag, overrides_rows=True)
    language = listed_language(utterances)
    if language is None and normaliser.is_on:
        language = languages.guess(_column(utterances, "text"))
        if language:
            say_guess(language)
    return replace(normaliser, language=language)


def listed_language(utterances: Sequence[Row]) -> str | None:
    """Give the language that most rows name, if any does."""
    counts = Counter(filter(None, _column(utterances, "language")))
    return max(counts, key=counts.__getitem__, default=None)


def say_guess(language: str) -> None:
    """Say which language the text is taken for."""
    say(f"The text is taken for {languages.describe(language)}. If it is not, give --language.")


def say_tags(normaliser: Normaliser, texts: Sequence[str], fate: str) -> None:
    """List the texts' tags, and say what becomes of them, as in "are not scored"."""
    counts = tags.count(texts)
    if not counts or not normaliser.is_on:
        return
    if normaliser.version == 1:
        warn(f"Tags count as words, as they did when this model trained: {tags.describe(counts)}.")
    else:
        say(f"These are taken for tags, and {fate}: {tags.describe(counts)}.")


def warn_if_case_matters(normaliser: Normaliser, texts: Sequence[str]) -> None:
    """Point to ``--no-normalise`` if the text is written in an alphabet such as Buckwalter's."""
    words = " ".join(texts[:: len(texts) // _SAMPLED_TEXTS + 1]).split()
    mixed = [word for word in words if _CAPITAL_INSIDE_A_WORD.search(word)]
    if normaliser.is_on and len(mixed) > _MAX_SHARE_WITH_INNER_CAPITALS * len(words):
        warn(
            f"Many words have a capital or a sign inside them, such as {mixed[0][:40]}, and "
            "normalising drops case and punctuation. If those are letters here, give "
            "--no-normalise."
        )
