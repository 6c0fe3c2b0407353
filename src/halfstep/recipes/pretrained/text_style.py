"""Writing transcripts with the case and the punctuation that a model's tokenizer has."""

import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Literal, Self

from halfstep.data.text import languages, punctuation, tags
from halfstep.data.text.normaliser import Normaliser
from halfstep.recipes.common.hugging_face import HfTokenizer

_SPECIAL_TOKEN = re.compile(r"<.+>|\[.+\]")
_CLAUSE_MARKS = ",\u060c\u3001\uff0c"
_LEAST_SHARE_OF_A_CASE = 0.3
_PLAIN_MARKS = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2011", "''\"\"--")


@dataclass(frozen=True)
class TextStyle:
    """What a tokenizer can write beside words. A run stores it, since its tokenizer may grow."""

    case: Literal["lower", "upper", "both"]
    marks: str | None
    """Its punctuation marks, if it has commas at all. ``None`` if it can write any character."""

    @classmethod
    def of(cls, tokenizer: HfTokenizer) -> Self:
        """Tell the style from a tokenizer's tokens."""
        tokens = tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)
        characters = set("".join(t for t in tokens if not _SPECIAL_TOKEN.fullmatch(t)))
        capitals = sum(map(str.isupper, characters))
        small_letters = sum(map(str.islower, characters))
        case: Literal["lower", "upper", "both"] = "both"
        if capitals <= _LEAST_SHARE_OF_A_CASE * small_letters:
            case = "lower"
        elif small_letters <= _LEAST_SHARE_OF_A_CASE * capitals:
            case = "upper"
        if characters.isdisjoint(_CLAUSE_MARKS):
            return cls(case, marks="")
        has_bytes = "<0x80>" in tokens or "\u0120" in tokens
        return cls(case, None if has_bytes else "".join(sorted(filter(_is_mark, characters))))

    def __call__(self, text: str, normaliser: Normaliser) -> str:
        """Write a transcript in this style, without its tags. One without words comes out empty."""
        normalised = normaliser(text)
        if not normaliser.is_on or not normalised:
            return normalised
        if self.marks == "" and self.case != "both":
            return replace(normaliser, case=self.case)(text)

        text = tags.remove(unicodedata.normalize("NFC", text))
        if self.marks == "":
            text = punctuation.drop(
                text.translate(_PLAIN_MARKS), languages.code(normaliser.language)
            )
        elif self.marks:
            text = "".join(map(self._as_written, text))
        if self.case != "both":
            text = normaliser.upper(text) if self.case == "upper" else normaliser.lower(text)
        return " ".join(text.split())

    def describe(self) -> str:
        """Say what becomes of transcripts, as in "in lower case, without punctuation"."""
        case = "with their case" if self.case == "both" else f"in {self.case} case"
        return f"{case}, {'without' if self.marks == '' else 'with their'} punctuation"

    def _as_written(self, character: str) -> str:
        """Replace a mark that the tokenizer lacks by its plain form, or else by a space."""
        assert self.marks is not None
        if not _is_mark(character) or character in self.marks + punctuation.SPOKEN_MARKS:
            return character
        plain = character.translate(_PLAIN_MARKS)
        return plain if plain in self.marks + "'" else " "


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("P")
