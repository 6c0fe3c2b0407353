"""Beam search over a CTC model's frames, with a lexicon and a language model, on flashlight."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from halfstep.data.text.scripts import is_unspaced
from halfstep.decoding.ctc import peak_probabilities
from halfstep.decoding.language import NATS, LanguageModel, flashlight
from halfstep.decoding.words import Word

_CLASSES_TRIED = 40
_BEAM_NATS = 25.0
_MAX_HOMOPHONES = 6  # flashlight's limit
_IMPOSSIBLE = -1e4

Frames = NDArray[np.float32]
"""``(frames, classes)`` log-probabilities."""


@dataclass(frozen=True)
class Alphabet:
    """What the search needs to know of an acoustic model's outputs."""

    blank: int
    gap: int | None
    """The class that may come between words: a space or a silence."""
    gap_ends_words: bool
    """Whether the gap must follow every word."""
    frame_seconds: float
    joins_words: bool = False
    """Whether words of a script without spaces are written together, where no gap parts them."""


@dataclass(frozen=True)
class Weights:
    """How the parts of a hypothesis's score are combined."""

    lm: float = 0.7
    word_bonus: float = 0.5
    rescore_share: float = 1.0
    """How much of the language model's score is the rescoring model's, if there is one."""


@dataclass(frozen=True)
class Hypothesis:
    """A transcript with its scores, which are natural logarithms."""

    words: tuple[Word, ...]
    acoustic: float
    lm: float
    rescored: float
    """By the rescoring model, or ``lm`` again if there is none."""

    def total(self, weights: Weights) -> float:
        """Return the score by which hypotheses are ranked."""
        language = self.lm + weights.rescore_share * (self.rescored - self.lm)
        return self.acoustic + weights.lm * language + weights.word_bonus * len(self.words)


class _Path(NamedTuple):
    """A result of flashlight's decoder."""

    labels: list[int]
    """The class of each frame."""
    word_ends: list[int]
    """For each frame, the number of the word that ends there, or -1."""
    words: tuple[Word, ...]
    acoustic: float


class BeamSearch:
    """A lexicon-constrained beam search, with optional rescoring by a second language model.

    ``spellings`` pairs each word that can be recognised with each of its sequences of classes.
    """

    def __init__(
        self,
        spellings: Iterable[tuple[str, Sequence[int]]],
        alphabet: Alphabet,
        lm: LanguageModel,
        rescorer: LanguageModel | None,
        beam: int,
    ) -> None:
        self.alphabet = alphabet
        self.lm = lm
        self.rescorer = rescorer
        self.beam = beam
        self._flashlight = flashlight("decoder")
        likeliest_first = sorted(spellings, key=lambda pair: -lm.unigrams[lm.number(pair[0])])
        self._word_of_number = {lm.number(word): word for word, _ in likeliest_first}
        self._trie = self._build_trie(likeliest_first)

    def __call__(self, log_probs: Frames, weights: Weights) -> list[Hypothesis]:
        """Return the transcripts that ``(frames, classes)`` leaves in the beam, best first.

        flashlight ends a word on the first frame of its last class, and lets nothing repeat that.
        This does no harm if a space ends each word. Otherwise the search runs on frames in which
        nothing lasts, and what it finds is then scored on the true ones.
        """
        blank = self.alphabet.blank
        log_probs = np.nan_to_num(log_probs, nan=_IMPOSSIBLE)
        if self.alphabet.gap_ends_words:
            paths = self._distinct_paths(log_probs, log_probs, weights)
            scores = [path.acoustic for path in paths]
        else:
            paths = self._distinct_paths(_onsets(log_probs, blank), log_probs, weights)
            scores = ctc_likelihoods(log_probs, [_collapse(path, blank) for path in paths], blank)

        hypotheses = []
        for path, score in zip(paths, scores, strict=True):
            sentence = [word.text for word in path.words]
            lm = self.lm.score(sentence)
            rescored = self.rescorer.score(sentence) if self.rescorer else lm
            acoustic = max(score, _IMPOSSIBLE)
            hypotheses.append(Hypothesis(path.words, acoustic=acoustic, lm=lm, rescored=rescored))
        return sorted(hypotheses, key=lambda hypothesis: -hypothesis.total(weights))

    def can_give(self, word: str) -> bool:
        """Tell whether a word is among those that can be recognised."""
        return self.lm.number(word) in self._word_of_number

    def _build_trie(self, likeliest_first: Sequence[tuple[str, Sequence[int]]]) -> Any:
        gap = self.alphabet.gap or 0
        highest_class = max((max(classes) for _, classes in likeliest_first), default=0)
        trie = self._flashlight.Trie(max(highest_class, gap) + 1, self.alphabet.blank)
        homophones: Counter[tuple[int, ...]] = Counter()
        for word, classes in likeliest_first:
            spelling = (*classes, gap) if self.alphabet.gap_ends_words else tuple(classes)
            homophones[spelling] += 1
            if homophones[spelling] <= _MAX_HOMOPHONES:
                number = self.lm.number(word)
                trie.insert(spelling, number, self.lm.unigrams[number])
        trie.smear(self._flashlight.SmearingMode.MAX)
        return trie

    def _distinct_paths(self, searched: Frames, log_probs: Frames, weights: Weights) -> list[_Path]:
        """Search, and keep the first path of each transcript. ``log_probs`` are the true frames."""
        greedy = log_probs.argmax(1).tolist()
        # As the decoder's frames do, these have one more frame and one more class.
        padded = np.pad(log_probs, ((0, 1), (0, 1)))
        paths: dict[tuple[str, ...], _Path] = {}
        for result in self._run_decoder(searched, weights):
            labels = result.tokens[1:-1]  # flashlight adds a frame at either end
            word_ends = result.words[1:-1]
            sentence = tuple(self._word_of_number[number] for number in word_ends if number >= 0)
            if sentence in paths:
                continue
            words = self._timed_words(labels, word_ends, greedy, peak_probabilities(padded, labels))
            non_acoustic = weights.lm * NATS * result.lmScore + weights.word_bonus * len(words)
            paths[sentence] = _Path(labels, word_ends, words, result.score - non_acoustic)
        return list(paths.values())

    def _run_decoder(self, log_probs: Frames, weights: Weights) -> Any:
        blank = self.alphabet.blank
        # One more class replaces a missing gap, and one more frame ends the last word.
        scores = np.pad(log_probs, ((0, 1), (0, 1)), constant_values=_IMPOSSIBLE)
        scores = np.ascontiguousarray(scores, np.float32)
        gap = log_probs.shape[1] if self.alphabet.gap is None else self.alphabet.gap
        final_class = gap if self.alphabet.gap_ends_words else blank
        scores[-1, final_class] = 0
        options = self._flashlight.LexiconDecoderOptions(
            beam_size=self.beam,
            beam_size_token=_CLASSES_TRIED,
            beam_threshold=_BEAM_NATS,
            lm_weight=weights.lm * NATS,
            word_score=weights.word_bonus,
            unk_score=-np.inf,
            sil_score=0.0,
            log_add=True,
            criterion_type=self._flashlight.CriterionType.CTC,
        )
        unknown_word = 0
        transitions: list[float] = []  # CTC has none
        is_token_lm = False
        decoder = self._flashlight.LexiconDecoder(
            options, self._trie, self.lm.kenlm, gap, blank, unknown_word, transitions, is_token_lm
        )
        return decoder.decode(scores.ctypes.data, *scores.shape)

    def _timed_words(
        self, labels: list[int], word_ends: list[int], greedy: list[int], peaks: list[float]
    ) -> tuple[Word, ...]:
        """Return the words of a path. ``greedy`` is the likeliest class of each frame."""
        blank = self.alphabet.blank
        gap = self.alphabet.gap
        frame_seconds = self.alphabet.frame_seconds
        words: list[Word] = []
        speech_frames = []  # of the current word
        has_gap = False  # before it
        for frame, (label, word_number) in enumerate(zip(labels, word_ends, strict=True)):
            if label not in (blank, gap):
                speech_frames.append(frame)
            has_gap = has_gap or label == gap
            if word_number < 0:
                continue
            frames = speech_frames or [frame]
            end = frames[-1] + 1
            if label != gap:
                # The path leaves a word's last class after one frame, though it may last longer.
                while end < len(greedy) and labels[end] == blank and greedy[end] == label:
                    end += 1
            text = self._word_of_number[word_number]
            is_joined = bool(words) and not has_gap and self._may_join(words[-1].text, text)
            times = (frames[0] * frame_seconds, end * frame_seconds)
            words.append(Word(text, *times, is_joined, confidence=min(peaks[at] for at in frames)))
            has_gap = False
            speech_frames = []
        return tuple(words)

    def _may_join(self, left: str, right: str) -> bool:
        """Tell whether two words are written without a space, if the path has no gap there."""
        return self.alphabet.joins_words and (is_unspaced(left[-1]) or is_unspaced(right[0]))


def _onsets(log_probs: Frames, blank: int) -> Frames:
    """Return the log-probability that each class begins at each frame.

    The blank also takes the probability that a class goes on from the frame before.
    """
    previous = np.exp(log_probs[:-1])
    previous[:, blank] = 0
    going_on = (previous * np.exp(log_probs[1:])).sum(1)
    onsets = log_probs.copy()
    onsets[1:] += np.log(np.maximum(1 - previous, 1e-6))
    onsets[1:, blank] = np.logaddexp(onsets[1:, blank], np.log(np.maximum(going_on, 1e-30)))
    return onsets


def _collapse(path: _Path, blank: int) -> list[int]:
    """Drop a path's blanks and repeats, but keep a repeat on which a word ends."""
    target = []
    previous = blank
    for label, word_number in zip(path.labels, path.word_ends, strict=True):
        if label != blank and (label != previous or word_number >= 0):
            target.append(label)
        previous = label
    return target


def ctc_likelihoods(log_probs: Frames, targets: list[list[int]], blank: int) -> list[float]:
    """Return each target's log-likelihood, summed over all of its alignments."""
    if not targets:
        return []
    losses = F.ctc_loss(
        torch.from_numpy(log_probs)[:, None].expand(-1, len(targets), -1),
        torch.tensor([label for target in targets for label in target], dtype=torch.long),
        input_lengths=torch.tensor([len(log_probs)] * len(targets)),
        target_lengths=torch.tensor([len(target) for target in targets]),
        blank=blank,
        reduction="none",
    )
    return (-losses).tolist()
