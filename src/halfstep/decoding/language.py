"""An n-gram language model, which KenLM holds."""

import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from halfstep.decoding.kneser_ney import END, START, UNKNOWN
from halfstep.runtime.system import extras

NATS = math.log(10)
"""In one of KenLM's units."""


def flashlight(part: str) -> Any:
    return extras.require(f"flashlight.lib.text.{part}", "Beam search", "flashlight-text")


@contextmanager
def _silenced() -> Iterator[None]:
    """KenLM draws on standard error from C++."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


class Refused(Exception):
    """KenLM cannot read a file, for this reason."""


class LanguageModel:
    """Scores are natural logarithms. A word is found whatever its case.

    ``more_words`` get numbers of their own too, and the score of an unknown word.
    """

    def __init__(
        self, path: Path, vocabulary: Sequence[str], more_words: Iterable[str] = ()
    ) -> None:
        self._known = set(map(str.lower, vocabulary))
        others = (word for word in more_words if not self.knows(word))
        listed = list(dict.fromkeys([UNKNOWN, *vocabulary, *others]))
        try:
            with _silenced():
                words = flashlight("dictionary").Dictionary(listed)
                self.kenlm = flashlight("decoder.kenlm").KenLM(str(path), words)
        except RuntimeError as error:
            reason = re.sub(r"(?s).*threw \w+( because `.*?')?\.\s*", "", str(error))
            raise Refused(" ".join(reason.split())[:200].rstrip(".")) from None
        self.unigrams = [self.kenlm.score(self.kenlm.start(True), n)[1] for n in range(len(listed))]
        """By a word's number, in KenLM's units."""
        likeliest_last = sorted(range(len(listed)), key=self.unigrams.__getitem__)
        self.numbers = {listed[number].lower(): number for number in likeliest_last}
        for marker in (UNKNOWN, START, END):
            self.numbers.pop(marker, None)

    def knows(self, word: str) -> bool:
        return word.lower() in self._known

    def number(self, word: str) -> int:
        return self.numbers.get(word.lower(), 0)

    def score(self, sentence: Iterable[str]) -> float:
        state, total = self.kenlm.start(False), 0.0
        for word in sentence:
            state, score = self.kenlm.score(state, self.number(word))
            total += score
        return NATS * float(total + self.kenlm.finish(state)[1])
