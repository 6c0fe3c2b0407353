"""A CTC head's characters or phones, as transformers' tokenizer keeps them."""

import json
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from halfstep.data.text.normaliser import Case, Normaliser
from halfstep.recipes.common import hugging_face
from halfstep.recipes.common.hugging_face import HfTokenizer

PHONEME_TOKENIZER = "Wav2Vec2PhonemeCTCTokenizer"

Units = Literal["characters", "digraphs", "phones"]
"""What a head's classes are. Digraphs are a few tokens of several letters among the characters."""

_UNKNOWN_TOKENS = ("<unk>", "[unk]")
_SPECIAL_TOKEN_BRACKETS = ("<>", "[]")


@dataclass(frozen=True)
class Vocabulary:
    """The token of each class. The default has no letters, and is the start of a new head's."""

    tokens: tuple[str, ...] = ("<pad>", "<unk>", "|")
    blank: int = 0
    space: str = "|"
    """The token between words."""
    writes_lower_case: bool = False
    """Whether the checkpoint writes its upper-case tokens in lower case."""
    units: Units = "characters"

    @property
    def has_phones(self) -> bool:
        """Whether transcripts are phones with spaces between them, and not text."""
        return self.units == "phones"

    @cached_property
    def written_tokens(self) -> list[str]:
        """The tokens that are neither special nor the space."""
        pairs = zip(self.tokens, self.class_texts, strict=True)
        return [token for token, text in pairs if text.strip()]

    def tokenizer(self) -> HfTokenizer:
        """Make the transformers tokenizer that is saved with the model."""
        transformers = hugging_face.import_transformers()
        if self.has_phones:
            delimiter = self.space if self.space in self.tokens else None
            tokenizer_class = getattr(transformers, PHONEME_TOKENIZER)
            settings = {"word_delimiter_token": delimiter, "do_phonemize": False}
        else:
            tokenizer_class = transformers.Wav2Vec2CTCTokenizer
            settings = {"word_delimiter_token": self.space, "do_lower_case": self.writes_lower_case}
        blank = self.tokens[self.blank]
        unknown = next((token for token in self.tokens if token.lower() in _UNKNOWN_TOKENS), blank)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "vocab.json")
            path.write_text(json.dumps(self._classes))
            return tokenizer_class(
                str(path),
                bos_token=None,
                eos_token=None,
                unk_token=unknown,
                pad_token=blank,
                clean_up_tokenization_spaces=False,
                **settings,
            )

    @cached_property
    def case(self) -> Case:
        """The case that most of the letters are in."""
        characters = [token for token in self.tokens if len(token) == 1]
        capitals = [character for character in characters if character.isupper()]
        small_letters = [character for character in characters if character.islower()]
        return "upper" if len(capitals) > len(small_letters) else "lower"

    @cached_property
    def class_texts(self) -> list[str]:
        """What each class writes. The blank and other special tokens write nothing."""
        return [self._text_of(token) for token in self.tokens]

    @property
    def rules(self) -> tuple[object, ...]:
        """All that ``normalise`` and ``split`` depend on, which a new character does not change."""
        tokens = () if self.units == "characters" else self.tokens
        return (self.units, self.case, self.space, self.tokens[self.blank], tokens)

    def normalise(self, text: str, normaliser: Normaliser) -> str:
        """Drop a text's punctuation, and put it in the vocabulary's case. Phones keep theirs."""
        if self.has_phones:
            return " ".join(self._as_phone(phone) for phone in text.split())
        text = text.replace(self.space, " ").replace(self.tokens[self.blank], " ")
        text = normaliser(text)
        if self.case == "lower":
            return text
        return "".join(_reversible_capital(character, normaliser) for character in text)

    def split(self, text: str) -> list[str]:
        """Split a normalised text into tokens. A character or phone without a class is one too."""
        if self.has_phones:
            return text.split()
        return self._longest_token.findall(text.replace(" ", self.space))

    def missing(self, texts: Iterable[str]) -> list[str]:
        """Give the tokens of normalised texts that have no class, sorted."""
        tokens = {token for text in texts for token in self.split(text)}
        return sorted(tokens - self._classes.keys())

    def extended(self, texts: Iterable[str]) -> Self:
        """Give this vocabulary with a class added for each token that it lacks."""
        return replace(self, tokens=(*self.tokens, *self.missing(texts)))

    def encode(self, text: str) -> list[int]:
        """Turn a normalised text into classes. It leaves out what ``missing`` names."""
        return [self._classes[token] for token in self.split(text) if token in self._classes]

    @property
    def space_class(self) -> int | None:
        """The class between words, if words are told apart by one."""
        return None if self.has_phones else self._classes.get(self.space)

    @cached_property
    def _longest_token(self) -> re.Pattern[str]:
        tokens = [] if self.units == "characters" else self.written_tokens
        long_tokens = [token for token in tokens if len(token) > 1]
        long_tokens.sort(key=len, reverse=True)
        return re.compile("|".join([*map(re.escape, long_tokens), "."]))

    def _as_phone(self, phone: str) -> str:
        """Put a phone in the vocabulary's case, unless case tells its phones apart."""
        if phone in self._classes:
            return phone
        spelling = "".join(self.written_tokens)
        if spelling.isupper():
            return phone.upper()
        return phone.lower() if spelling.islower() else phone

    @cached_property
    def _classes(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    def _text_of(self, token: str) -> str:
        if token == self.space:
            return " "
        brackets = token[:1] + token[-1:]
        if token == self.tokens[self.blank] or brackets in _SPECIAL_TOKEN_BRACKETS:
            return ""
        text = token.lower() if self.writes_lower_case else token
        return f" {text}" if self.has_phones else text


def _reversible_capital(character: str, normaliser: Normaliser) -> str:
    """Capitalise a letter, unless its capital is another letter's too, or is two letters."""
    capital = normaliser.upper(character)
    return capital if normaliser.lower(capital) == character else character
