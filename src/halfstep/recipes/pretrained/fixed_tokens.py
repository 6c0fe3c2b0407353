"""The tokens of a decoder, which never grow, from a tokenizer of any make."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from halfstep.decoding.words import Word, from_tokens
from halfstep.recipes.common.hugging_face import HfTokenizer
from halfstep.recipes.pretrained.subwords import Subwords

_INCOMPLETE_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class PythonTokens:
    """What ``Subwords`` is to the package tokenizers, for SentencePiece and other tokenizers."""

    tokenizer: HfTokenizer
    classes: int

    def encode(self, text: str) -> list[int]:
        """Turn a text into classes. It leaves out what ``missing`` names."""
        return list(filter(self._is_written, self._tokens_of(text)))

    def missing(self, texts: Iterable[str]) -> list[str]:
        """Give the texts' characters that no class writes, sorted."""
        characters = set("".join("".join(texts).split()))
        return sorted(character for character in characters if not self._can_write(character))

    def words(self, tokens: Iterable[tuple[int, Word]]) -> list[Word]:
        """Join classes into words. Each comes with a ``Word`` that has its confidence."""
        numbers = []
        pieces = []
        written = ""
        for number, scored in tokens:
            if self._is_written(number):
                numbers.append(number)
                text = self._text_of(numbers).rstrip(_INCOMPLETE_CHARACTER)
                pieces.append(replace(scored, text=text[len(written) :]))
                written = text
        return from_tokens(pieces)

    @cached_property
    def _unwritten(self) -> frozenset[int]:
        space = getattr(self.tokenizer, "word_delimiter_token_id", None)
        return frozenset(self.tokenizer.all_special_ids) - {space}

    def _is_written(self, number: int) -> bool:
        return number < self.classes and number not in self._unwritten

    def _tokens_of(self, text: str) -> list[int]:
        tokens = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return list(tokens)

    def _text_of(self, numbers: list[int]) -> str:
        # A tokenizer that was made for CTC would otherwise join double letters.
        return str(
            self.tokenizer.decode(numbers, group_tokens=False, clean_up_tokenization_spaces=False)
        )

    def _can_write(self, character: str) -> bool:
        tokens = self._tokens_of(character)
        return all(map(self._is_written, tokens)) and bool(self._text_of(tokens).strip())


def fixed_tokens(tokenizer: HfTokenizer, classes: int, end: int) -> Subwords | PythonTokens:
    """Give the tokens of a decoder with that many classes, of which ``end`` is never text."""
    if tokenizer.is_fast:
        return Subwords(tokenizer, classes, blank=end)
    return PythonTokens(tokenizer, classes)
