"""What the recognisers with a CTC topology share: from frames to words, greedily or by search."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.decoding import ctc
from halfstep.decoding.beam import Alphabet, Search, Weights
from halfstep.decoding.words import Guess, Word, text_of
from halfstep.recipes.common.recognition import Heard, TimedRecogniser
from halfstep.runtime import trees
from halfstep.runtime.errors import UsageError


class CtcRecogniser(TimedRecogniser):
    search: Search | None = None
    """Without one, each frame's likeliest class is taken."""
    weights = Weights()
    needs_search = False
    """Whether its classes are phones, so that it comes with a language model."""
    model: Any

    @property
    @abstractmethod
    def alphabet(self) -> Alphabet: ...

    @property
    def spellings(self) -> Sequence[str]:
        """What each class writes. Phones write nothing."""
        return ()

    @abstractmethod
    def spelled(self, word: str) -> tuple[str, Sequence[Sequence[int]]]:
        """A word as the model writes it, and its sequences of classes, if it has any."""

    @abstractmethod
    def clip(self, samples: Floats) -> Any:
        """Audio as a clip without labels."""

    @abstractmethod
    def scored(self, clips: Sequence[Any]) -> tuple[Tensor, list[int], Tensor]:
        """``(batch, time, classes)`` log-probabilities, their lengths, and the clips' losses."""

    def use_lexicon(self, path: Path | None, encoding: str | None) -> Sequence[str]:
        """Take the pronunciations in a file, and give the words that are known without a
        language model."""
        if path:
            raise UsageError(
                "--lexicon is for conformer-mmi. This model spells the language model's words by "
                "itself, so leave it out."
            )
        return ()

    def on_device(self, batch: Any) -> Any:
        device = next(self.model.parameters()).device
        return trees.map_tensors(lambda tensor: tensor.to(device), batch)

    @torch.no_grad()
    def frames(self, clips: Sequence[Any]) -> tuple[list[NDArray[np.float32]], list[float]]:
        """Each clip's ``(time, classes)`` log-probabilities, and the loss of its own labels."""
        log_probs, lengths, losses = self.scored(clips)
        rows = zip(log_probs.float().cpu().numpy(), lengths, strict=True)
        return [row[:length] for row, length in rows], losses.tolist()

    def _guesses(self, log_probs: NDArray[np.float32]) -> list[Guess]:
        if self.search is None:
            path, step = log_probs.argmax(-1).tolist(), self.alphabet.frame_seconds
            return [Guess(tuple(ctc.words(path, self.spellings, step)), 0.0)]
        found = self.search(log_probs, self.weights)
        return [Guess(h.words, h.total(self.weights)) for h in found] or [Guess((), 0.0)]

    def recognise(self, clips: Sequence[Any]) -> list[Heard]:
        heard = []
        for log_probs, loss, clip in zip(*self.frames(clips), clips, strict=True):
            best, *others = (text_of(guess.words) for guess in self._guesses(log_probs))
            heard.append(Heard(best, loss, len(clip.labels), tuple(others)))
        return heard

    def guesses(self, samples: Floats) -> list[Guess]:
        """The n-best list, best first."""
        return self._guesses(self.frames([self.clip(samples)])[0][0])

    def words(self, samples: Floats, timed: bool) -> list[Word]:
        return list(self.guesses(samples)[0].words)
