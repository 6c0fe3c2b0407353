"""The units that a recogniser emits: characters or sentencepiece pieces. Class 0 is CTC's blank."""

import base64
import io
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import sentencepiece

from halfstep.runtime.errors import UsageError, first_line

Case = Literal["upper", "lower"]

_SPACE = "\u2581"
_KEPT_INSIDE_WORDS = "'-"
_KEPT_BETWEEN_DIGITS = ".,:/"
_SPOKEN_MARKS = "%&@#"
_MAX_SENTENCES = 200_000


def normalise(text: str, case: Case) -> str:
    """One case, single spaces, and no punctuation but what is part of a word or a number."""
    text = unicodedata.normalize("NFC", text).replace("\u2019", "'").replace(_SPACE, " ")
    text = f" {text.upper() if case == 'upper' else text.lower()} "

    def kept(at: int) -> str:
        before, character, after = text[at - 1], text[at], text[at + 1]
        category = unicodedata.category(character)
        if category == "Cf":  # invisible; the joiners change how a word is spelled
            return character if character in "\u200c\u200d" else ""
        if category[0] not in "PC" or character in _SPOKEN_MARKS:
            return character
        in_word = character in _KEPT_INSIDE_WORDS and before.isalnum() and after.isalnum()
        in_number = character in _KEPT_BETWEEN_DIGITS and before.isdigit() and after.isdigit()
        return character if in_word or in_number else " "

    if not text.replace(" ", "").isalnum():
        text = "".join(map(kept, range(1, len(text) - 1)))
    return " ".join(text.split())


def usual_case(texts: Iterable[str]) -> Case:
    """Upper only for a corpus that is written so."""
    votes = [text.isupper() for text in texts if text.lower() != text.upper()]
    return "upper" if sum(votes) > 0.9 * len(votes) else "lower"


@dataclass(frozen=True)
class Units:
    pieces: tuple[str, ...]
    """Class ``i + 1`` is ``pieces[i]``."""
    case: Case
    model: bytes = b""
    """The sentencepiece model. Without one, the pieces are characters."""

    @classmethod
    def characters(cls, texts: Sequence[str], case: Case) -> Self:
        return cls(tuple(sorted({" ", *"".join(texts)})), case)

    @classmethod
    def subwords(cls, texts: Sequence[str], case: Case, count: int) -> Self:
        """At most ``count`` byte-pair units, less the merges that the texts never end up using."""
        alphabet = cls.characters(texts, case).pieces
        if count <= len(alphabet):
            raise UsageError(
                f"--units {count} is too few for text with {len(alphabet)} different characters. "
                "Ask for more, or for --units chars."
            )
        sample, model = texts[:: len(texts) // _MAX_SENTENCES + 1], io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sample),
                model_writer=model,
                model_type="bpe",
                vocab_size=count + 1,
                hard_vocab_limit=False,
                character_coverage=1.0,
                normalization_rule_name="identity",
                max_sentence_length=1 << 16,
                bos_id=-1,
                eos_id=-1,
                num_threads=1,
                minloglevel=2,
            )
        except RuntimeError as error:
            raise UsageError(
                f"Cannot make {count} units of this text ({first_line(error)}). Use --units chars."
            ) from None
        splitter = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        used = {splitter.id_to_piece(i) for ids in splitter.encode(list(sample)) for i in ids if i}
        letters = {character.replace(" ", _SPACE) for character in alphabet}
        return cls(tuple(sorted(used | letters)), case, model.getvalue())

    @property
    def classes(self) -> int:
        return len(self.pieces) + 1

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {piece: number for number, piece in enumerate(self.pieces, 1)}

    @cached_property
    def _splitter(self) -> Any:
        return sentencepiece.SentencePieceProcessor(model_proto=self.model)

    def missing(self, text: str) -> set[str]:
        """The characters of normalised text that no unit spells."""
        return {c for c in set(text) - {" "} if c not in self._numbers}

    def encode(self, text: str) -> list[int]:
        """Normalised text as classes. It leaves out what ``missing`` names."""
        numbers = self._numbers
        parts = self._splitter.encode(text, out_type=str) if self.model else text
        spelled = (unit for part in parts for unit in ([part] if part in numbers else part))
        return [numbers[unit] for unit in spelled if unit in numbers]

    @cached_property
    def spellings(self) -> list[str]:
        """What each class writes."""
        return ["", *(piece.replace(_SPACE, " ") for piece in self.pieces)]

    def extended(self, texts: Iterable[str]) -> Self:
        """With the characters that these texts need added at the end."""
        new = sorted(self.missing("".join(texts)))
        return type(self)((*self.pieces, *new), self.case, self.model)

    def to_json(self) -> dict[str, Any]:
        model = base64.b64encode(self.model).decode()
        return {"pieces": self.pieces, "case": self.case, "sentencepiece": model}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(tuple(saved["pieces"]), saved["case"], base64.b64decode(saved["sentencepiece"]))
