"""Tags: what a transcript notes beside its words, such as ``[noise]``, ``<unk>`` and ``!SIL``."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable

_NAME = r"[^\s\[\]<>{}【】]{1,40}"
_FEW_WORDS = rf"{_NAME}(?: {_NAME}){{0,2}}"
_EVENTS = """
    applause breath breathing cough coughs coughing crosstalk inaudible laugh laughs laughing
    laughter music noise sigh sighs silence unintelligible
    applaus beifall gelächter lachen musik  applaudissements musique rires  aplausos música risas
    risos  applausi musica risate  gelach muziek  alk\u0131ş gülüşmeler müzik
    аплодисменты музыка смех  笑 笑い 拍手 音楽  笑声 掌声 音乐 笑聲 掌聲 音樂  박수 웃음 음악
"""
"""Parentheses and asterisks mostly hold spoken words, so in those only these names are tags."""
_EVENT = f"(?i:{'|'.join(_EVENTS.split())})"
_TAG = re.compile(
    "|".join(
        [
            r"\[laughter-(?=[a-z'-]{1,40}\])",  # Switchboard's, around a word said with a laugh
            # A letter or two inside a word, as in "th[e]" and "[T]he", are part of that word.
            rf"(?!(?<=[a-zA-Z])\[[a-zA-Z]{{1,2}}\]|\[[a-zA-Z]{{1,2}}\][a-z])\[ ?{_FEW_WORDS} ?\]",
            rf"\[(?=[^\[\]]{{0,60}}\b{_EVENT}\b)[^\[\]]{{1,60}}\]",  # a caption's description
            rf"(?!(?<=<)<{_FEW_WORDS}>>)<{_FEW_WORDS}>",  # two of each are quotation marks
            rf"【{_NAME}】",
            r"(?<!\S)\{[A-Za-z_-]{2,40}\}(?!\w)",  # TED-LIUM
            rf"\{{\\{_NAME}\}}",  # a subtitle's position or style
            rf"\(\(?{_EVENT}\)\)?|\uff08{_EVENT}\uff09|\*{_EVENT}\*|#{_EVENT}#",
            r"(?<!\S)%HESITATION\b",  # NIST
            r"\+\+\w{1,40}\+\+|(?<!\S)\+[A-Z]{2,40}\+(?!\S)",  # Sphinx
            r"(?<!\S)!(?:SIL|sil)\b",  # Kaldi
            r"(?<!\S)[blnou]/(?!\S)",  # KsponSpeech
        ]
    )
)
_MARKS = "[<{【!+(\uff08*#%/"
_MARK_OF_A_TAG = re.compile(f"[{re.escape(_MARKS)}]")
_TEXTS_AT_ONCE = 256
_TAGS_SHOWN = 10


def remove(text: str, gap: str = " ") -> str:
    """Put ``gap`` in the place of each tag."""
    return _TAG.sub(gap, text) if _MARK_OF_A_TAG.search(text) else text


def blank_out(text: str) -> str:
    """Put a space in the place of each character of a tag, so that the rest keeps its places."""
    return _TAG.sub(lambda tag: " " * len(tag[0]), text)


def count(texts: Iterable[str]) -> Counter[str]:
    """Count each tag of the texts."""
    counts: Counter[str] = Counter()
    remaining = iter(texts)
    while block := list(itertools.islice(remaining, _TEXTS_AT_ONCE)):
        joined = "".join(block)
        if any(mark in joined for mark in _MARKS):  # which is far faster than any pattern
            marked = filter(_MARK_OF_A_TAG.search, block)
            counts.update(tag for text in marked for tag in _TAG.findall(text))
    return counts


def describe(counts: Counter[str]) -> str:
    """List the most frequent tags with their counts, as in ``[noise] (12), <unk> (3)``."""
    shown = [f"{tag} ({times:,})" for tag, times in counts.most_common(_TAGS_SHOWN)]
    if len(counts) > _TAGS_SHOWN:
        shown.append(f"and {len(counts) - _TAGS_SHOWN:,} more")
    return ", ".join(shown)
