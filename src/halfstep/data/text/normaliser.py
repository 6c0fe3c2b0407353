"""The normaliser that training, scoring and language models share. A model stores its own."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from halfstep.data.text import languages, punctuation, scripts, tags, version_1
from halfstep.runtime.errors import UsageError

Case = Literal["upper", "lower"]

VERSION = 2
"""Of the rules. A change to what they make of a text needs a new one, for stored models' sake."""

_DOTLESS_I = "\u0131"
_TURKIC_LANGUAGES = ("tr", "az", "crh", "gag")
_VARIANTS = str.maketrans(
    {
        "\u2019": "'",
        **dict.fromkeys("\u2010\u2011\u2212", "-"),
        "\ufe0f": "",  # asks for a symbol in colour
    }
)
# Other widths, ligatures such as that of fi, and the radicals that look like Chinese characters.
_OTHER_FORM = re.compile("[\uff00-\uffef\ufb00-\ufb06\u2f00-\u2fd5]+")
_THAI_AM_IN_PARTS = re.compile("\u0e4d([\u0e48-\u0e4b]?)\u0e32")  # around its tone mark
_SAME_WHEN_SCORED = str.maketrans(
    {
        **dict.fromkeys(f"{punctuation.APOSTROPHES}\u02bb\u02bc\u05f3", "'"),
        "\u05f4": '"',
        "\u05be": "-",
        punctuation.TIBETAN_DOT: " ",
    }
)
_LETTERS = "A-Za-zÀ-ÖØ-öø-\u024f\u0391-\u03a1\u03a3-\u03ce\u0400-\u0481"  # Latin, Greek, Cyrillic
_CLAUSE_MARKS = ",.?!;:"
_INNER_MARK = f"(?<=[{_LETTERS}])['-](?=[{_LETTERS}])"
_PLAIN_PROSE = re.compile(rf"(?:[{_LETTERS}0-9 ]++|[{_CLAUSE_MARKS}]++(?= |\Z)|{_INNER_MARK})*+")
_EDGE_APOSTROPHE = re.compile(r"(?<!\S)'|'(?!\S)")


def usual_case(texts: Iterable[str]) -> Case:
    """Choose the case to normalise to: upper only for a corpus that is written so."""
    is_upper = [text.isupper() for text in texts if text.lower() != text.upper()]
    return "upper" if is_upper.count(True) > 0.9 * len(is_upper) else "lower"


def require_version(version: int) -> None:
    """Refuse a stored model whose text rules are not known."""
    if version not in range(1, VERSION + 1):
        raise UsageError(f"The model has version {version} of the text rules. Upgrade halfstep.")


@dataclass(frozen=True, kw_only=True)
class Normaliser:
    """Gives a text in one case and single spaces, without its tags and its punctuation."""

    case: Case = "lower"
    language: str | None = None
    """That of the texts which name none of their own. ``None`` if it is not known."""
    overrides_rows: bool = False
    """Whether ``language`` holds for every text, as ``--language`` does. This is not stored."""
    is_on: bool = True
    """If not, a text only gets single spaces."""
    version: int = VERSION

    def __call__(self, text: str) -> str:
        """Normalise a text."""
        if self.version == 1 and self.is_on:
            return version_1.normalise(text, self.case)
        text = unicodedata.normalize("NFC", text)
        if self.is_on and _PLAIN_PROSE.fullmatch(text):
            for mark in _CLAUSE_MARKS:  # as the rules below would, in a tenth of the time
                if mark in text:
                    text = text.replace(mark, "")
            text = self.upper(text) if self.case == "upper" else self.lower(text)
            return " ".join(text.split()) if "  " in text else text.strip()
        if self.is_on:
            text = _OTHER_FORM.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
            text = _THAI_AM_IN_PARTS.sub("\\1\u0e33", text)
            # Punctuation, unlike a space, leaves no trace in a script without spaces.
            text = tags.remove(text.translate(_VARIANTS), gap=";")
            text = punctuation.drop(text, languages.code(self.language))
        text = self.upper(text) if self.case == "upper" else self.lower(text)
        return " ".join(text.split())

    def for_row(self, language: str | None) -> Self:
        """Give the normaliser for an utterance whose list says that it is in ``language``."""
        if not language or language == self.language or self.overrides_rows:
            return self
        return replace(self, language=language)

    def for_scoring(self, text: str) -> str:
        """Normalise a reference or a hypothesis, and drop the differences that cannot be heard."""
        text = self.lower(self(text))
        if self.is_on and self.version > 1:
            text = _EDGE_APOSTROPHE.sub("", text.translate(_SAME_WHEN_SCORED))
        return scripts.without_optional_spaces(" ".join(text.split()))

    def lower(self, text: str) -> str:
        """Put a text in lower case by its language's rules, unless normalising is off."""
        if not self.is_on:
            return text
        if self.version == 1 or (text.isascii() and not self._is_turkic):
            return text.lower()
        if self._is_turkic:
            text = text.replace("I", _DOTLESS_I)
        # Python gives the small letter of İ a second dot.
        return text.lower().replace("i\u0307", "i")

    def upper(self, text: str) -> str:
        """Put a text in capitals by its language's rules, unless normalising is off."""
        if not self.is_on:
            return text
        if self.version > 1 and self._is_turkic:
            text = text.replace("i", "İ")
        return text.upper()

    @property
    def _is_turkic(self) -> bool:
        return languages.code(self.language) in _TURKIC_LANGUAGES

    def to_json(self) -> dict[str, Any]:
        """Give the entry ``text`` of ``model.json``. The case is stored with the vocabulary."""
        return {"version": self.version, "language": self.language, "normalise": self.is_on}

    @classmethod
    def from_json(cls, stored: dict[str, Any] | None, case: Case = "lower") -> Self:
        """Invert ``to_json``. A model without the entry has version 1."""
        if stored is None:
            return cls(case=case, version=1)
        require_version(stored["version"])
        return cls(
            case=case,
            language=stored["language"],
            is_on=stored["normalise"],
            version=stored["version"],
        )
