"""The classes of a head that writes subwords, and how they grow for a new alphabet."""

import json
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from halfstep.decoding.words import Word, from_tokens
from halfstep.recipes.common.hugging_face import HfTokenizer
from halfstep.runtime.errors import UsageError

_SPACE_MARK = "\u2581"


@dataclass(frozen=True)
class Subwords:
    """A tokenizer of the package tokenizers, with the head that it belongs to."""

    tokenizer: HfTokenizer
    classes: int
    """The head's. They may be more than the tokens, or fewer."""
    blank: int | None

    def encode(self, text: str) -> list[int]:
        """Turn a text into classes. It leaves out what ``missing`` names."""
        return [number for number in self._tokens_of(text) if self._is_written(number)]

    def missing(self, texts: Iterable[str]) -> list[str]:
        """Give the characters that no class writes, sorted. A tokenizer of words lacks words."""
        words = {word for text in texts for word in text.split()}
        return sorted({unit for word in words for unit in self._missing_in(word)})

    def extended(self, texts: Iterable[str]) -> Self:
        """Give these classes and one more for each missing character. The old keep their numbers.

        The characters join the tokenizer's own model. As added tokens, each would end its word.
        """
        characters = self.missing(texts)
        if not characters:
            return self
        with tempfile.TemporaryDirectory() as folder:
            self.tokenizer.save_pretrained(folder)
            path = Path(folder, "tokenizer.json")
            description = json.loads(path.read_bytes())
            classes = self._append(description["model"], characters)
            path.write_text(json.dumps(description))
            tokenizer = type(self.tokenizer).from_pretrained(folder)
        extended = replace(self, tokenizer=tokenizer, classes=classes)
        is_kept = self.tokenizer.get_vocab().items() <= tokenizer.get_vocab().items()
        if extended.missing(characters) or not is_kept:
            raise _fixed_vocabulary_error(characters)
        return extended

    @cached_property
    def class_texts(self) -> list[str]:
        """What each class writes, with a space before a word's first. The blank writes nothing."""
        # A decoder drops the space at the start of a text, so each class follows another.
        written = [number for number in range(self.classes) if self._is_written(number)]
        first = self.encode("a")[-1:] or written[-1:]
        lead = self._backend.decode(first)
        texts = [""] * self.classes
        for number in written:
            texts[number] = self._backend.decode([*first, number]).removeprefix(lead)
        return texts

    def words(self, tokens: Iterable[tuple[int, Word]]) -> list[Word]:
        """Join classes into words. Each comes with a ``Word`` that has its times and confidence."""
        stream = import_module("tokenizers.decoders").DecodeStream(skip_special_tokens=True)
        pieces = []
        for number, timed in tokens:
            if self._is_written(number):
                # A character of several bytes comes with its last.
                pieces.append(replace(timed, text=stream.step(self._backend, number) or ""))
        return from_tokens(pieces)

    @property
    def _backend(self) -> Any:
        return self.tokenizer.backend_tokenizer

    @cached_property
    def _unwritten(self) -> frozenset[int | None]:
        return frozenset([self.blank, *self.tokenizer.all_special_ids])

    def _tokens_of(self, text: str) -> list[int]:
        return list(self._plain.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _plain(self) -> Any:
        """The tokenizer without its added tokens, so that a user's ``<blank>`` stays text.

        NVIDIA's digits are added tokens too, beside which a space would be lost or gained.
        """
        description = json.loads(self._backend.to_str())
        model = description["model"]
        if model["type"] == "BPE":
            added = {token["content"]: token["id"] for token in description["added_tokens"]}
            model["vocab"] |= {text: number for text, number in added.items() if len(text) == 1}
        description |= {"added_tokens": [], "padding": None, "truncation": None}
        return import_module("tokenizers").Tokenizer.from_str(json.dumps(description))

    def _is_written(self, number: int) -> bool:
        return number < self.classes and number not in self._unwritten

    def _missing_in(self, word: str) -> list[str]:
        if self._can_write(word):
            return []
        if type(self._backend.model).__name__ == "WordLevel":
            return [word]
        characters = [each for each in set(self._normalised(word)) if not self._can_write(each)]
        return characters or ([] if all(map(self._is_written, self._tokens_of(word))) else [word])

    def _can_write(self, text: str) -> bool:
        """A tokenizer without an unknown token drops a character without a trace."""
        tokens = self._tokens_of(text)
        lost = set(self._normalised(text)) - set(self._plain.decode(tokens))
        return all(map(self._is_written, tokens)) and not lost

    def _normalised(self, text: str) -> str:
        """Give the characters that the tokenizer makes of a text, without any spaces."""
        normalizer = self._backend.normalizer
        text = normalizer.normalize_str(text) if normalizer else text
        return "".join(text.replace(_SPACE_MARK, " ").split())

    def _append(self, model: dict[str, Any], characters: Sequence[str]) -> int:
        """Add characters to the model in a ``tokenizer.json``, and count all classes then."""
        by_number = {number: token for token, number in self.tokenizer.get_vocab().items()}
        count = max(self.classes, max(by_number) + 1)
        # Added tokens, such as the blank, would otherwise move behind the new characters.
        later = [by_number.get(n, f"<unused{n}>") for n in range(len(model["vocab"]), count)]
        later += characters
        if model["type"] in ("BPE", "WordLevel"):
            model["vocab"] |= {token: n for n, token in enumerate(later, len(model["vocab"]))}
        elif model["type"] == "Unigram":
            lowest = min(score for _, score in model["vocab"])
            model["vocab"] += [[token, lowest] for token in later]
        else:
            raise _fixed_vocabulary_error(characters)
        return count + len(characters)


def _fixed_vocabulary_error(characters: Sequence[str]) -> UsageError:
    return UsageError(
        f"The model's tokenizer lacks {' '.join(characters[:20])}, and is of a kind that cannot "
        "grow. Write the transcripts without them, or give a CTC model --new-head."
    )
