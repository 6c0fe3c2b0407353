"""An n-gram language model, which KenLM holds."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from halfstep.decoding.kneser_ney import END, START, UNKNOWN
from halfstep.runtime.system import extras

NATS = math.log(10)
"""Turns KenLM's base-10 logarithms into natural ones."""


def flashlight(part: str) -> Any:
    """Import a module of flashlight-text, or say how to install it."""
    return extras.require(f"flashlight.lib.text.{part}", "Beam search", "flashlight-text")


@contextmanager
def _silenced() -> Iterator[None]:
    """Discard standard error, on which KenLM draws a progress bar from C++."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


class KenLMError(Exception):
    """KenLM cannot read a file, for this reason."""


class LanguageModel:
    """Scores sentences with an ARPA or binary model. A word is found whatever its case.

    ``more_words`` get numbers of their own too, and the score of an unknown word. ``lower`` gives
    a word's lower case, or the word itself where case matters.

    Attributes:
        kenlm: flashlight's wrapper of the model, which takes words by their numbers.
        unigrams: Each word's base-10 log-probability without a context, by its number.
        numbers: Each word's number, by its lower case. Of two spellings, the likelier counts.
    """

    def __init__(
        self,
        path: Path,
        vocabulary: Sequence[str],
        more_words: Iterable[str] = (),
        lower: Callable[[str], str] = str.lower,
    ) -> None:
        self._lower = lower
        self._known = set(map(lower, vocabulary))
        unknown_words = [word for word in more_words if not self.knows(word)]
        words = list(dict.fromkeys([UNKNOWN, *vocabulary, *unknown_words]))
        try:
            with _silenced():
                dictionary = flashlight("dictionary").Dictionary(words)
                self.kenlm = flashlight("decoder.kenlm").KenLM(str(path), dictionary)
        except RuntimeError as error:
            raise KenLMError(_reason(error)) from None

        no_context = self.kenlm.start(True)  # False would start with <s>
        self.unigrams = [self.kenlm.score(no_context, number)[1] for number in range(len(words))]
        likeliest_last = sorted(range(len(words)), key=self.unigrams.__getitem__)
        self.numbers = {lower(words[number]): number for number in likeliest_last}
        for marker in (UNKNOWN, START, END):
            self.numbers.pop(marker, None)

    def knows(self, word: str) -> bool:
        """Tell whether the word is in the model's own vocabulary."""
        return self._lower(word) in self._known

    def number(self, word: str) -> int:
        """Return the word's number, or 0 for ``<unk>``."""
        return self.numbers.get(self._lower(word), 0)

    def score(self, sentence: Iterable[str]) -> float:
        """Return the natural log-probability of a whole sentence, its end included."""
        state = self.kenlm.start(False)
        total = 0.0
        for word in sentence:
            state, word_score = self.kenlm.score(state, self.number(word))
            total += word_score
        _, end_score = self.kenlm.finish(state)
        return NATS * float(total + end_score)


def _reason(error: RuntimeError) -> str:
    """Return KenLM's message on one line, without the place in its C++ source."""
    message = re.sub(r"(?s).*threw \w+( because `.*?')?\.\s*", "", str(error))
    return " ".join(message.split())[:200].rstrip(".")
