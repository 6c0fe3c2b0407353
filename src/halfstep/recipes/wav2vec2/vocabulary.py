"""A CTC head's characters, as transformers' tokenizer keeps them."""

import json
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from halfstep.data.text.units import Case, normalise
from halfstep.recipes.common import pretrained


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[str, ...] = ("<pad>", "<unk>", "|")
    blank: int = 0
    space: str = "|"
    lowers: bool = False
    """Whether the checkpoint writes its upper-case tokens in lower case."""

    @classmethod
    def read(cls, name: str, classes: int) -> Self | None:
        """The checkpoint's own, if it has one of characters."""
        try:
            tokenizer = pretrained.library().Wav2Vec2CTCTokenizer.from_pretrained(name)
        except (OSError, TypeError, ValueError):
            return None  # as one that is only pretrained has none
        names = {number: token for token, number in tokenizer.get_vocab().items()}
        tokens = tuple(names.get(number, f"<unused{number}>") for number in range(classes))
        blank, space = tokenizer.pad_token_id, str(tokenizer.word_delimiter_token)
        if blank is None or blank >= classes or sum(len(t) == 1 for t in tokens) < classes / 3:
            return None
        return cls(tokens, blank, " " if " " in tokens else space, tokenizer.do_lower_case)

    def tokenizer(self) -> Any:
        unknown = next((t for t in self.tokens if t.lower() in ("<unk>", "[unk]")), None)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "vocab.json")).write_text(json.dumps(self._numbers))
            return pretrained.library().Wav2Vec2CTCTokenizer(
                str(path),
                bos_token=None,
                eos_token=None,
                unk_token=unknown or self.tokens[self.blank],
                pad_token=self.tokens[self.blank],
                word_delimiter_token=self.space,
                do_lower_case=self.lowers,
                clean_up_tokenization_spaces=False,
            )

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    @cached_property
    def case(self) -> Case:
        letters = [token for token in self.tokens if len(token) == 1]
        return (
            "upper" if sum(map(str.isupper, letters)) > sum(map(str.islower, letters)) else "lower"
        )

    @cached_property
    def spellings(self) -> list[str]:
        """What each class writes. The blank and other special tokens write nothing."""

        def spelling(token: str) -> str:
            is_special = token == self.tokens[self.blank] or token[:1] + token[-1:] in ("<>", "[]")
            return " " if token == self.space else "" if is_special else token

        return [spelling(t).lower() if self.lowers else spelling(t) for t in self.tokens]

    def normalise(self, text: str) -> str:
        """A letter stays small if its capital is another letter's too, or is two letters."""
        text = text.replace(self.space, " ").replace(self.tokens[self.blank], " ")
        text = normalise(text, "lower")
        if self.case == "lower":
            return text
        return "".join(c.upper() if c.upper().lower() == c else c for c in text)

    def missing(self, texts: Iterable[str]) -> list[str]:
        return sorted(set("".join(texts).replace(" ", self.space)) - self._numbers.keys())

    def extended(self, texts: Iterable[str]) -> Self:
        return replace(self, tokens=(*self.tokens, *self.missing(texts)))

    def encode(self, text: str) -> list[int]:
        """Normalised text as classes. It leaves out what ``missing`` names."""
        return [self._numbers[c] for c in text.replace(" ", self.space) if c in self._numbers]
