"""Beam search over a CTC model's frames, with a lexicon and a language model, on flashlight."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from halfstep.decoding.language import NATS, LanguageModel, flashlight
from halfstep.decoding.words import Word

_CLASSES_TRIED = 40
_BEAM_NATS = 25.0
_HOMOPHONES = 6  # flashlight's limit
_IMPOSSIBLE = -1e4

Frames = NDArray[np.float32]


@dataclass(frozen=True)
class Alphabet:
    blank: int
    gap: int | None
    """The class that may stand between words: a space or a silence."""
    gap_ends_words: bool
    """Whether it must."""
    frame_seconds: float


@dataclass(frozen=True)
class Weights:
    lm: float = 0.7
    word_bonus: float = 0.5
    rescore_share: float = 1.0
    """How much of the language model's score is the rescoring model's, if there is one."""


@dataclass(frozen=True)
class Hypothesis:
    words: tuple[Word, ...]
    acoustic: float
    lm: float
    rescored: float
    """By the rescoring model, or ``lm`` again. All are natural logarithms."""

    def total(self, weights: Weights) -> float:
        language = self.lm + weights.rescore_share * (self.rescored - self.lm)
        return self.acoustic + weights.lm * language + weights.word_bonus * len(self.words)


class Search:
    """``spellings`` pairs each word that can be heard with each of its sequences of classes."""

    def __init__(
        self,
        spellings: Iterable[tuple[str, Sequence[int]]],
        alphabet: Alphabet,
        lm: LanguageModel,
        rescorer: LanguageModel | None,
        beam: int,
    ) -> None:
        self.alphabet, self.lm, self.rescorer, self.beam = alphabet, lm, rescorer, beam
        self._library = flashlight("decoder")
        self._words: dict[int, str] = {}
        likeliest_first = sorted(spellings, key=lambda pair: -lm.unigrams[lm.number(pair[0])])
        highest = max((max(way) for _, way in likeliest_first), default=0)
        self._trie = self._library.Trie(max(highest, alphabet.gap or 0) + 1, alphabet.blank)
        homophones = Counter[tuple[int, ...]]()
        for word, way in likeliest_first:
            self._words[number := lm.number(word)] = word
            path = (*way, alphabet.gap or 0) if alphabet.gap_ends_words else tuple(way)
            homophones[path] += 1
            if homophones[path] <= _HOMOPHONES:
                self._trie.insert(path, number, lm.unigrams[number])
        self._trie.smear(self._library.SmearingMode.MAX)

    def __call__(self, log_probs: Frames, weights: Weights) -> list[Hypothesis]:
        """The transcripts that ``(frames, classes)`` leaves in the beam, best first.

        flashlight ends a word on the first frame of its last class, and lets nothing repeat that.
        This does no harm if a space ends each word. Otherwise the search runs on frames in which
        nothing lasts, and what it finds is then scored on the true ones.
        """
        alphabet, log_probs = self.alphabet, np.nan_to_num(log_probs, nan=_IMPOSSIBLE)
        searched = log_probs if alphabet.gap_ends_words else _onsets(log_probs, alphabet.blank)
        likeliest, found = log_probs.argmax(1).tolist(), dict[tuple[str, ...], Any]()
        for result in self._decoded(searched, weights):
            path, ends = result.tokens[1:-1], result.words[1:-1]
            words = self._timed(path, ends, likeliest)
            added = weights.lm * NATS * result.lmScore + weights.word_bonus * len(words)
            said = tuple(word.text for word in words)
            found.setdefault(said, (words, result.score - added, path, ends))
        acoustic = [score for _, score, _, _ in found.values()]
        if found and not alphabet.gap_ends_words:
            labels = [_labels(path, ends, alphabet.blank) for _, _, path, ends in found.values()]
            acoustic = _likelihoods(log_probs, labels, alphabet.blank)
        hypotheses = []
        for (said, (words, *_)), score in zip(found.items(), acoustic, strict=True):
            lm = self.lm.score(said)
            rescored = self.rescorer.score(said) if self.rescorer else lm
            hypotheses.append(Hypothesis(words, max(score, _IMPOSSIBLE), lm, rescored))
        return sorted(hypotheses, key=lambda hypothesis: -hypothesis.total(weights))

    def _decoded(self, log_probs: Frames, weights: Weights) -> Any:
        library, blank = self._library, self.alphabet.blank
        # One more class stands in for a missing gap, and one more frame ends the last word.
        scores = np.pad(log_probs, ((0, 1), (0, 1)), constant_values=_IMPOSSIBLE)
        scores = np.ascontiguousarray(scores, np.float32)
        gap = log_probs.shape[1] if self.alphabet.gap is None else self.alphabet.gap
        scores[-1, gap if self.alphabet.gap_ends_words else blank] = 0
        options = library.LexiconDecoderOptions(
            beam_size=self.beam,
            beam_size_token=_CLASSES_TRIED,
            beam_threshold=_BEAM_NATS,
            lm_weight=weights.lm * NATS,
            word_score=weights.word_bonus,
            unk_score=-np.inf,
            sil_score=0.0,
            log_add=True,
            criterion_type=library.CriterionType.CTC,
        )
        decoder = library.LexiconDecoder(
            options, self._trie, self.lm.kenlm, gap, blank, 0, [], False
        )
        return decoder.decode(scores.ctypes.data, *scores.shape)

    def _timed(self, path: list[int], ends: list[int], likeliest: list[int]) -> tuple[Word, ...]:
        words, sounding, step = [], list[int](), self.alphabet.frame_seconds
        blank, gap = self.alphabet.blank, self.alphabet.gap
        for frame, (label, ended) in enumerate(zip(path, ends, strict=True)):
            if label != blank and label != gap:
                sounding.append(frame)
            if ended >= 0:
                first, end = (sounding[0], sounding[-1] + 1) if sounding else (frame, frame + 1)
                while (
                    end < len(likeliest) and path[end] == blank and likeliest[end] == label != gap
                ):
                    end += 1
                words.append(Word(self._words[ended], first * step, end * step))
                sounding = []
        return tuple(words)


def _onsets(log_probs: Frames, blank: int) -> Frames:
    """The chance that each class begins at each frame. The blank takes that of one going on."""
    chances = np.exp(log_probs[:-1])
    chances[:, blank] = 0
    going_on = (chances * np.exp(log_probs[1:])).sum(1)
    onsets = log_probs.copy()
    onsets[1:] += np.log(np.maximum(1 - chances, 1e-6))
    onsets[1:, blank] = np.logaddexp(onsets[1:, blank], np.log(np.maximum(going_on, 1e-30)))
    return onsets


def _labels(path: list[int], ends: list[int], blank: int) -> list[int]:
    steps = zip(path, [blank, *path], ends, strict=False)
    return [now for now, before, ended in steps if now != blank and (now != before or ended >= 0)]


def _likelihoods(log_probs: Frames, labels: list[list[int]], blank: int) -> list[float]:
    frames = torch.from_numpy(log_probs)[:, None].expand(-1, len(labels), -1)
    joined = torch.tensor([label for some in labels for label in some], dtype=torch.long)
    lengths = torch.tensor([len(log_probs)] * len(labels)), torch.tensor(list(map(len, labels)))
    return (-F.ctc_loss(frames, joined, *lengths, blank, reduction="none")).tolist()
