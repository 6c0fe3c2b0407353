"""A CTC head's characters, as transformers' tokenizer keeps them."""

import json
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from halfstep.data.text.units import Case, normalise
from halfstep.recipes.common import hugging_face
from halfstep.recipes.common.hugging_face import HfTokenizer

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

    @classmethod
    def read(cls, name: str, classes: int) -> Self | None:
        """Read a checkpoint's vocabulary, if it has one of characters."""
        transformers = hugging_face.import_transformers()
        try:
            tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(name)
        except (OSError, TypeError, ValueError):
            return None  # a model that is only pretrained has no tokenizer
        by_class = {number: token for token, number in tokenizer.get_vocab().items()}
        tokens = tuple(by_class.get(number, f"<unused{number}>") for number in range(classes))

        blank = tokenizer.pad_token_id
        if blank is None or blank >= classes:
            return None
        characters = [token for token in tokens if len(token) == 1]
        if len(characters) < classes / 3:
            return None  # its tokens are phones or subwords
        space = " " if " " in tokens else str(tokenizer.word_delimiter_token)
        return cls(tokens, blank=blank, space=space, writes_lower_case=tokenizer.do_lower_case)

    def tokenizer(self) -> HfTokenizer:
        """Make the transformers tokenizer that is saved with the model."""
        blank = self.tokens[self.blank]
        unknown = next((token for token in self.tokens if token.lower() in _UNKNOWN_TOKENS), blank)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "vocab.json")
            path.write_text(json.dumps(self._classes))
            return hugging_face.import_transformers().Wav2Vec2CTCTokenizer(
                str(path),
                bos_token=None,
                eos_token=None,
                unk_token=unknown,
                pad_token=blank,
                word_delimiter_token=self.space,
                do_lower_case=self.writes_lower_case,
                clean_up_tokenization_spaces=False,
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

    def normalise(self, text: str) -> str:
        """Drop a text's punctuation, and put it in the vocabulary's case."""
        text = text.replace(self.space, " ").replace(self.tokens[self.blank], " ")
        text = normalise(text, "lower")
        if self.case == "lower":
            return text
        return "".join(_reversible_capital(character) for character in text)

    def missing(self, texts: Iterable[str]) -> list[str]:
        """Give the characters of normalised texts that have no class, sorted."""
        characters = set("".join(texts).replace(" ", self.space))
        return sorted(characters - self._classes.keys())

    def extended(self, texts: Iterable[str]) -> Self:
        """Give this vocabulary with a class added for each character that it lacks."""
        return replace(self, tokens=(*self.tokens, *self.missing(texts)))

    def encode(self, text: str) -> list[int]:
        """Turn a normalised text into classes. It leaves out what ``missing`` names."""
        tokens = text.replace(" ", self.space)
        return [self._classes[token] for token in tokens if token in self._classes]

    @cached_property
    def _classes(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    def _text_of(self, token: str) -> str:
        if token == self.space:
            return " "
        brackets = token[:1] + token[-1:]
        if token == self.tokens[self.blank] or brackets in _SPECIAL_TOKEN_BRACKETS:
            return ""
        return token.lower() if self.writes_lower_case else token


def _reversible_capital(character: str) -> str:
    """Capitalise a letter, unless its capital is another letter's too, or is two letters."""
    capital = character.upper()
    return capital if capital.lower() == character else character
