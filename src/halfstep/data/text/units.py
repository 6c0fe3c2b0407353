"""The units that a recogniser emits: characters or subwords. Class 0 is CTC's blank."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import sentencepiece

from halfstep.data.text.normaliser import Case
from halfstep.runtime.errors import UsageError, first_line

_SPACE = "\u2581"  # as sentencepiece writes it
_MAX_SENTENCES = 200_000


@dataclass(frozen=True)
class Units:
    """A recogniser's vocabulary, and the tokenizer that goes with it."""

    pieces: tuple[str, ...]
    """Class ``i + 1`` is ``pieces[i]``."""
    case: Case
    model: bytes = b""
    """The sentencepiece model. Without one, the units are characters."""

    @classmethod
    def characters(cls, texts: Sequence[str], case: Case) -> Self:
        """Make a unit of the space, and of each character of the normalised texts."""
        return cls(tuple(sorted({" ", *"".join(texts)})), case)

    @classmethod
    def subwords(cls, texts: Sequence[str], case: Case, count: int) -> Self:
        """Learn at most ``count`` byte-pair units, less the merges that the texts never use."""
        alphabet = cls.characters(texts, case).pieces
        if count <= len(alphabet):
            raise UsageError(
                f"--units {count} is too few for text with {len(alphabet)} different characters. "
                "Ask for more, or for --units chars."
            )
        stride = len(texts) // _MAX_SENTENCES + 1
        sample = texts[::stride]
        model = _train_bpe(sample, count)
        tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model)
        used_ids = {i for ids in tokenizer.encode(list(sample)) for i in ids}
        used = {tokenizer.id_to_piece(i) for i in used_ids - {tokenizer.unk_id()}}
        letters = {character.replace(" ", _SPACE) for character in alphabet}
        return cls(tuple(sorted(used | letters)), case, model)

    @property
    def classes(self) -> int:
        """The number of the model's outputs: the units and the blank."""
        return len(self.pieces) + 1

    @cached_property
    def _class_of(self) -> dict[str, int]:
        return {unit: number for number, unit in enumerate(self.pieces, 1)}

    @cached_property
    def _tokenizer(self) -> Any:
        return sentencepiece.SentencePieceProcessor(model_proto=self.model)

    def missing(self, text: str) -> set[str]:
        """Return the characters of normalised text that no unit spells."""
        return {character for character in set(text) - {" "} if character not in self._class_of}

    def encode(self, text: str) -> list[int]:
        """Turn normalised text into classes. It leaves out what ``missing`` names."""
        class_of = self._class_of
        tokens = self._tokenizer.encode(text, out_type=str) if self.model else text
        classes = []
        for token in tokens:
            if token in class_of:
                classes.append(class_of[token])
            else:  # a merge that was dropped as unused is spelled out
                classes += [class_of[character] for character in token if character in class_of]
        return classes

    def encode_letters(self, text: str) -> list[int]:
        """Turn a word into the classes of its characters, with no mark of a word's start."""
        return [self._class_of[character] for character in text]

    @cached_property
    def spellings(self) -> list[str]:
        """The text that each class writes. The blank's is empty."""
        return ["", *(unit.replace(_SPACE, " ") for unit in self.pieces)]

    def extended(self, texts: Iterable[str]) -> Self:
        """Return a copy with the characters that these texts need added at the end."""
        new = sorted(self.missing("".join(texts)))
        return type(self)((*self.pieces, *new), self.case, self.model)

    def to_json(self) -> dict[str, Any]:
        """Return the form that ``model.json`` stores."""
        model = base64.b64encode(self.model).decode()
        return {"pieces": self.pieces, "case": self.case, "sentencepiece": model}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """Invert ``to_json``."""
        return cls(tuple(saved["pieces"]), saved["case"], base64.b64decode(saved["sentencepiece"]))


def _train_bpe(texts: Sequence[str], count: int) -> bytes:
    """Train a sentencepiece model of at most ``count`` units besides its unknown one."""
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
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
    return model.getvalue()
