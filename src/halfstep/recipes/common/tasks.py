"""The ``task`` column of a list, by which a text transcribes or translates its audio."""

from dataclasses import replace

from halfstep.data.text.normaliser import Normaliser

TRANSLATION_LANGUAGE = "en"


def task_name(spelled: str) -> str:
    """Give a task's usual name.

    >>> task_name("<|Translate|>")
    'translate'
    """
    return spelled.strip("<|> ").lower()


def text_language(spoken: str | None, task: str | None) -> str | None:
    """Give the language of a text, from that of its audio and from its task."""
    return TRANSLATION_LANGUAGE if task_name(task or "") == "translate" else spoken


def normaliser_for(normaliser: Normaliser, spoken: str | None, task: str | None) -> Normaliser:
    """Give the normaliser of a row's text. ``--language`` names what is spoken in a translation."""
    if task_name(task or "") == "translate":
        return replace(normaliser, language=TRANSLATION_LANGUAGE)
    return normaliser.for_row(spoken)
