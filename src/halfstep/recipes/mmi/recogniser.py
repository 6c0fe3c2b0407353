"""A Conformer over phones with its lexicon: what a ``conformer-mmi`` run folder stands for."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.corpus.utterance import Utterance
from halfstep.data.features.filterbank import Filterbank
from halfstep.data.text import lexicon as lexicons
from halfstep.data.text.lexicon import SILENCE, Lexicon, Way
from halfstep.data.text.units import normalise
from halfstep.decoding.beam import Alphabet
from halfstep.engine.options import RunOptions
from halfstep.models.conformer import Conformer, ConformerConfig
from halfstep.ops.mmi import mmi_losses
from halfstep.recipes.common import corpora
from halfstep.recipes.common.ctc import CtcRecogniser
from halfstep.recipes.conformer.recogniser import unlabelled
from halfstep.recipes.mmi.clips import Batch, Clip, Clips, collate, with_words
from halfstep.recipes.store import description
from halfstep.runtime.system.console import say

LEXICON = "lexicon.txt"

_WORDS_SHOWN = 20


@dataclass(frozen=True)
class Description:
    """All of the recogniser but its weights and its language model."""

    shape: ConformerConfig
    filterbank: Filterbank
    lexicon: Lexicon

    def files(self) -> dict[str, bytes]:
        parts = {name: dataclasses.asdict(getattr(self, name)) for name in ("shape", "filterbank")}
        phones, case, entries = self.lexicon.phones, self.lexicon.case, self.lexicon.entries
        own = description.file(**parts, phones=phones, case=case, letters=entries is None)
        lines = (f"{w}\t{' '.join(way)}\n" for w, ways in (entries or {}).items() for way in ways)
        return own | ({LEXICON: "".join(lines).encode()} if entries else {})

    @classmethod
    def read(cls, folder: Path) -> "Description":
        def parse(saved: dict[str, Any]) -> Description:
            lexicon = Lexicon(tuple(saved["phones"]), saved["case"])
            if not saved["letters"]:
                path = folder / LEXICON
                lexicon = lexicon.with_entries(lexicons.read(path, lexicon.case), path)
            return cls(
                ConformerConfig(**saved["shape"]), Filterbank(**saved["filterbank"]), lexicon
            )

        return description.read(folder, parse)


class MmiConformer(Conformer):
    bigram: Tensor

    def __init__(self, shape: ConformerConfig, classes: int) -> None:
        super().__init__(shape, classes)
        self.register_buffer("bigram", torch.zeros(classes, classes).log_softmax(1))

    def scored(self, batch: Batch, ctc_weight: float = 0.0) -> tuple[Tensor, list[int], Tensor]:
        """The log-probabilities, their lengths, and each utterance's loss."""
        log_probs, frames = self(batch.augmented, batch.lengths)
        return (
            log_probs,
            frames,
            mmi_losses(log_probs, frames, batch.graphs, self.bigram, ctc_weight),
        )


def say_unknown(clips: Clips, consequence: str) -> None:
    if unknown := clips.unknown_words():
        shown = " ".join(word for word, _ in unknown.most_common(_WORDS_SHOWN))
        more = " ..." * (len(unknown) > _WORDS_SHOWN)
        say(f"The lexicon lacks {len(unknown):,} word(s), {consequence}: {shown}{more}")


class MmiRecogniser(CtcRecogniser):
    window_seconds = 20.0
    needs_search = True
    loss_weight = 100
    """In the validation score. The loss is a phone's, and the WER from a narrow, untuned search."""
    model: MmiConformer

    def __init__(self, described: Description) -> None:
        self.filterbank, self.lexicon = described.filterbank, described.lexicon
        self.sample_rate = self.filterbank.sample_rate
        self.model = MmiConformer(described.shape, self.lexicon.classes)

    @classmethod
    def create(cls, folder: Path, options: RunOptions) -> Self:
        """Make the model that the folder describes."""
        return cls(Description.read(folder))

    @property
    def alphabet(self) -> Alphabet:
        return Alphabet(0, SILENCE, False, 4 / self.filterbank.frames_per_second)

    def use_lexicon(self, path: Path | None, encoding: str | None) -> Sequence[str]:
        if path:
            entries = lexicons.read(path, self.lexicon.case, encoding)
            self.lexicon = self.lexicon.with_entries(entries, path)
        return list(self.lexicon.entries or ())

    def spelled(self, word: str) -> tuple[str, list[Way]]:
        written = normalise(word, self.lexicon.case)
        return (written, self.lexicon.ways(written)) if written.lower() == word else (word, [])

    def clips(self, utterances: Sequence[Utterance], options: RunOptions) -> Clips:
        clips = Clips(utterances, self.lexicon.case, corpora.cache(options), self.filterbank)
        clips.pronounce(self.lexicon)
        say_unknown(clips, "which count as errors")
        return clips

    def clip(self, samples: Floats) -> Clip:
        return with_words(unlabelled(samples, self.filterbank), [])

    def scored(self, clips: Sequence[Clip]) -> tuple[Tensor, list[int], Tensor]:
        return self.model.scored(self.on_device(collate(clips)))
