"""Tags: what a transcript notes beside its words, such as ``[noise]``, ``<unk>`` and ``!SIL``."""

import re
from collections import Counter
from collections.abc import Iterable

_NAME = r"[^\s\[\]<>{}【】]{1,40}"
_FEW_WORDS = rf"{_NAME}(?: {_NAME}){{0,2}}"
# Parentheses and asterisks mostly hold spoken words, so in those only the usual names are tags.
_EVENT = (
    "(?i:applause|breath(?:ing)?|cough(?:s|ing)?|crosstalk|inaudible|laugh(?:s|ing|ter)?|music"
    "|noise|sighs?|silence|unintelligible)"
)
_TAG = re.compile(
    "|".join(
        [
            # A letter or two inside a word, as in "th[e]" and "[T]he", are part of that word.
            rf"(?!(?<=[a-zA-Z])\[[a-zA-Z]{{1,2}}\]|\[[a-zA-Z]{{1,2}}\][a-z])\[{_FEW_WORDS}\]",
            rf"<{_FEW_WORDS}>",
            rf"【{_NAME}】",
            r"(?<!\S)\{[A-Za-z_-]{2,40}\}(?!\w)",  # TED-LIUM
            rf"\(\(?{_EVENT}\)\)?|\*{_EVENT}\*",
            r"(?<!\S)%HESITATION\b",  # NIST
            r"\+\+\w{1,40}\+\+",  # Sphinx
            r"(?<!\S)!(?:SIL|sil)\b",  # Kaldi
        ]
    )
)
_OPENING_MARK = re.compile(r"[\[<{【!+(*%]")
_TAGS_SHOWN = 10


def remove(text: str, gap: str = " ") -> str:
    """Put ``gap`` in the place of each tag."""
    return _TAG.sub(gap, text) if _OPENING_MARK.search(text) else text


def blank_out(text: str) -> str:
    """Put a space in the place of each character of a tag, so that the rest keeps its places."""
    return _TAG.sub(lambda tag: " " * len(tag[0]), text)


def count(texts: Iterable[str]) -> Counter[str]:
    """Count each tag of the texts."""
    marked = filter(_OPENING_MARK.search, texts)
    return Counter(tag for text in marked for tag in _TAG.findall(text))


def describe(counts: Counter[str]) -> str:
    """List the most frequent tags with their counts, as in ``[noise] (12), <unk> (3)``."""
    shown = [f"{tag} ({times:,})" for tag, times in counts.most_common(_TAGS_SHOWN)]
    if len(counts) > _TAGS_SHOWN:
        shown.append(f"and {len(counts) - _TAGS_SHOWN:,} more")
    return ", ".join(shown)
