"""What the recognisers with a CTC topology share: from frames to words, greedily or by search."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.text import scripts
from halfstep.decoding import ctc
from halfstep.decoding.beam import Alphabet, BeamSearch, Hypothesis, Weights
from halfstep.decoding.mismatches import fits
from halfstep.decoding.words import NBestEntry, Word, text_of
from halfstep.precision import inference
from halfstep.recipes.common.recognition import AnyClip, TimedRecogniser, Transcript

ClipSearch = Callable[[Weights], list[Hypothesis]]
"""The search of one clip, which the model has been run on. It gives the best hypothesis first."""

# The alarm for blanks waits for this share of the run, within these bounds on the step.
_ALARM_RUN_SHARE = 0.4
_ALARM_EARLIEST_STEP = 50
_ALARM_LATEST_STEP = 10_000
_ALARM_DELETED_SHARE = 0.98


class CtcOutput(NamedTuple):
    """A model's output for a batch."""

    log_probs: Tensor
    """``(batch, time, classes)``"""
    lengths: list[int]
    """How many frames of each row are real."""
    losses: Tensor
    """``(batch,)``: the loss of each clip's own labels."""


class Emission(NamedTuple):
    """A model's output for one clip, on the host."""

    log_probs: Floats
    """``(time, classes)``"""
    loss: float


class Spelling(NamedTuple):
    """A word of a language model, in a recogniser's terms."""

    written: str
    """The word as the recogniser writes it."""
    sequences: Sequence[Sequence[int]]
    """Each sequence of classes that gives the word. There are none if the model cannot give it."""


class CtcRecogniser(TimedRecogniser):
    """A recogniser that gives a class or a blank for each frame, and can take a beam search."""

    search: BeamSearch | None = None
    """Without one, decoding is greedy: each frame's likeliest class is taken."""
    search_weights = Weights()

    @property
    @abstractmethod
    def alphabet(self) -> Alphabet:
        """The special classes, and the length of a frame."""

    @property
    @abstractmethod
    def class_texts(self) -> Sequence[str]:
        """What each class writes in greedy decoding."""

    @cached_property
    def writes_unspaced_script(self) -> bool:
        """Whether most of its classes are of a script without spaces, so that words need none."""
        return scripts.is_mostly_unspaced(self.class_texts)

    def text_alphabet(self, blank: int, space: int | None, frame_seconds: float) -> Alphabet:
        """Make the ``alphabet`` of characters with a class for the space, or of subwords."""
        return Alphabet(
            blank=blank,
            gap=space,
            gap_ends_words=space is not None and not self.writes_unspaced_script,
            frame_seconds=frame_seconds,
            joins_words=self.writes_unspaced_script,
        )

    @property
    def silent_classes(self) -> tuple[int, ...]:
        """The blank, and the classes that only part words."""
        silent = {number for number, text in enumerate(self.class_texts) if not text.strip()}
        silent.add(self.alphabet.blank)
        if self.alphabet.gap is not None:
            silent.add(self.alphabet.gap)
        return tuple(sorted(silent))

    @abstractmethod
    def spell(self, word: str) -> Spelling:
        """Spell a language model's word, after ``normaliser.lower``, in the model's classes."""

    @abstractmethod
    def unlabelled_clip(self, samples: Floats) -> AnyClip:
        """Make a clip of audio at ``sample_rate``."""

    @abstractmethod
    def run_model(self, clips: Sequence[AnyClip]) -> CtcOutput:
        """Collate clips, and run the model on them."""

    @torch.no_grad()
    def emissions(self, clips: Sequence[AnyClip]) -> list[Emission]:
        """Run the model on a batch of clips, and give each one's output without its padding."""
        output = self.run_model(clips)
        log_probs = inference.checked(output.log_probs.float()).cpu().numpy()
        rows = zip(log_probs, output.lengths, output.losses.tolist(), strict=True)
        return [Emission(padded[:length], loss) for padded, length, loss in rows]

    def recognise(self, clips: Sequence[AnyClip]) -> list[Transcript]:
        """Transcribe a batch of clips, and give the loss of each one's own labels."""
        if any(clip.seconds > self.max_clip_seconds for clip in clips):
            if len(clips) == 1:
                return [self.recognise_long(clips[0].samples)]
            return [self.recognise([clip])[0] for clip in clips]
        return [
            transcript_of(self._decode(emission.log_probs), emission.loss, len(clip.labels))
            for clip, emission in zip(clips, self.emissions(clips), strict=True)
        ]

    def searches(self, clips: Sequence[AnyClip]) -> list[ClipSearch]:
        """Run the model on a batch of clips, and give each one's ``search``, for any weights."""
        assert self.search is not None
        return [partial(self.search, emission.log_probs) for emission in self.emissions(clips)]

    def likelihood_fit(self, clip: AnyClip, decoys: Sequence[Sequence[int]]) -> float:
        """Compare the likelihood of the clip's labels with those of the decoys."""
        [emission] = self.emissions([clip])
        return fits.ctc_fit(clip.labels, emission.log_probs, self.alphabet.blank, decoys)

    def n_best(self, samples: Floats) -> list[NBestEntry]:
        """Give the hypotheses for one window, best first."""
        [emission] = self.emissions([self.unlabelled_clip(samples)])
        return self._decode(emission.log_probs)

    def words(self, samples: Floats, timed: bool) -> list[Word]:
        """Transcribe one window. The times cost nothing, so they are always there."""
        return list(self.n_best(samples)[0].words)

    def _decode(self, log_probs: Floats) -> list[NBestEntry]:
        """Give at least one hypothesis for ``(time, classes)`` log-probabilities, best first."""
        if self.search is None:
            words = ctc.words(log_probs, self.class_texts, self.alphabet.frame_seconds)
            return [NBestEntry(tuple(words), score=0.0)]
        return self.entries_of(self.search(log_probs, self.search_weights))

    def entries_of(self, hypotheses: Sequence[Hypothesis]) -> list[NBestEntry]:
        """Give what a search has found as an n-best list, which is never empty."""
        if not hypotheses:
            return [NBestEntry((), score=0.0)]
        return [NBestEntry(each.words, each.total(self.search_weights)) for each in hypotheses]


class PhoneRecogniser(CtcRecogniser):
    """A recogniser whose classes are phones. It needs a search, so its run has a language model."""

    @property
    def class_texts(self) -> Sequence[str]:
        """Nothing: only the search turns phones into words."""
        return ()

    @property
    @abstractmethod
    def phones(self) -> Sequence[str]:
        """The name of each class after the blank."""

    @property
    @abstractmethod
    def lexicon_words(self) -> Sequence[str]:
        """The words that have a pronunciation. There are none if the phones are letters."""

    @abstractmethod
    def use_lexicon(self, path: Path, encoding: str | None) -> None:
        """Replace the pronunciations by those in a file."""


class TransducerRecogniser(CtcRecogniser):
    """A transducer with a CTC head. It has a beam search that needs no language model."""

    beam: int | None = None
    """How many hypotheses the transducer scores. Without it or a ``search``, it is greedy."""


def transcript_of(guesses: Sequence[NBestEntry], loss: float, label_count: int) -> Transcript:
    """Make a clip's transcript of its n-best list, and of the loss of its own labels."""
    texts = [text_of(guess.words) for guess in guesses]
    return Transcript(texts[0], loss, label_count, alternatives=tuple(texts[1:]))


def blank_alarm(scores: Mapping[str, float], step: int, total: int) -> str | None:
    """Give a warning if the model still emits only blanks late in a run. It is a ``Recipe.alarm``.

    CTC's loss falls for a while even if the model never emits anything.
    """
    first_step = np.clip(_ALARM_RUN_SHARE * total, _ALARM_EARLIEST_STEP, _ALARM_LATEST_STEP)
    if step < first_step or scores["deletions"] < _ALARM_DELETED_SHARE * scores["words"]:
        return None
    return (
        "Long after warm-up, the model still emits only blanks. Likely causes: a learning rate "
        "that is too high or too low (try --lr a third as high first), transcripts that do not "
        "match their audio (see 'halfstep check'), silent audio, or too few steps for a new head."
    )
