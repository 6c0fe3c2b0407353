"""A Conformer with its features and units: what a run folder stands for."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.data import audio
from halfstep.data.cache import FeatureCache
from halfstep.data.corpus import say_problems
from halfstep.data.features import Filterbank
from halfstep.data.layouts.detect import read_split
from halfstep.data.plan import Cut
from halfstep.data.units import Units
from halfstep.decoding import ctc, scoring
from halfstep.models.conformer import Conformer, ConformerShape
from halfstep.recipes.conformer.clips import Batch, Clip, Clips, collate, normalised
from halfstep.runtime import files, memory, world
from halfstep.runtime.console import say
from halfstep.runtime.errors import UsageError

FORMAT = 1
FILE = "model.json"

_SCORING_SECONDS = 60.0
_WINDOW_FRAMES = 2000
_PAUSE_FRAMES = 20


@dataclass(frozen=True)
class Description:
    """All of a recogniser but its weights."""

    shape: ConformerShape
    filterbank: Filterbank
    units: Units

    def to_bytes(self) -> bytes:
        parts = {name: dataclasses.asdict(getattr(self, name)) for name in ("shape", "filterbank")}
        return files.json_bytes({"format": FORMAT, **parts, "units": self.units.to_json()})

    @classmethod
    def read(cls, folder: Path) -> Self:
        saved = files.read_json(folder / FILE)
        files.require_format(folder / FILE, saved.get("format"), FORMAT)
        try:
            shape, filterbank = ConformerShape(**saved["shape"]), Filterbank(**saved["filterbank"])
            return cls(shape, filterbank, Units.from_json(saved["units"]))
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{folder / FILE} is damaged ({error!r}). Restore it.") from None


def ctc_losses(log_probs: Tensor, frames: list[int], batch: Batch) -> Tensor:
    """The negative log-likelihood of each utterance, which is infinite if it cannot align."""
    labels = batch.labels.to(log_probs.device)
    if torch.are_deterministic_algorithms_enabled():  # CUDA's backward pass is not
        log_probs, labels = log_probs.cpu(), labels.cpu()
    losses = F.ctc_loss(
        log_probs.transpose(0, 1),
        labels,
        torch.tensor(frames),
        torch.tensor(batch.label_lengths),
        reduction="none",
    )
    return losses.to(batch.features.device)


class Recogniser:
    def __init__(self, description: Description) -> None:
        self.description, self.units = description, description.units
        self.model = Conformer(description.shape, self.units.classes)

    @torch.no_grad()
    def _recognise(self, clips: Sequence[Clip]) -> tuple[list[str], list[float]]:
        """The most likely unit of each frame, as text, and the loss of each clip's own labels."""
        batch = collate(clips)
        log_probs, frames = self.model(
            batch.features.to(self.model.head.weight.device), batch.lengths
        )
        paths = zip(log_probs.argmax(-1).tolist(), frames, strict=True)
        texts = [self.units.decode(ctc.collapse(path[:length])) for path, length in paths]
        return texts, ctc_losses(log_probs, frames, batch).tolist()

    def score(self, clips: Clips) -> dict[str, float]:
        """Error rates and loss. The processes share the batches, which do not depend on them."""
        everyone, seconds = world.current(), np.maximum(clips.seconds, 0.01)
        batches = Cut(_SCORING_SECONDS)(np.arange(len(clips)), seconds)
        counts, losses = Counter[str](), list[tuple[float, int]]()
        for indices in batches[everyone.rank :: everyone.size]:
            loaded = [clips[index] for index in indices]
            texts, nlls = self._recognise(loaded)
            references = [clips.texts[clips.rows[index]] for index in indices]
            counts.update(scoring.count_errors(zip(references, texts, strict=True)))
            losses += [(nll, len(clip.labels)) for nll, clip in zip(nlls, loaded, strict=True)]
        shards = everyone.gather((counts, losses))
        aligned = sorted(pair for _, shard in shards for pair in shard if pair[0] != np.inf)
        loss = sum(nll for nll, _ in aligned) / max(sum(count for _, count in aligned), 1)
        return scoring.error_rates(sum((counts for counts, _ in shards), Counter())) | {
            "loss": loss
        }

    def evaluate(
        self, sources: Sequence[Path], split: str | None, cache_size: str
    ) -> dict[str, float]:
        corpus = read_split(sources, split or "test", or_all=split in (None, "test"))
        cache = FeatureCache(memory.parse_bytes(cache_size))
        with world.current().first_goes_first():
            clips = Clips.read(
                corpus.utterances, self.units.case, cache, self.description.filterbank
            )
        problems = corpus.problems + clips.problems
        say_problems(problems, "'halfstep check' lists them all.")
        if not len(clips):
            raise UsageError("No utterance is left to score. Mend the problems named above.")
        clips.label(self.units)
        if missing := self.units.missing("".join(clips.texts[row] for row in clips.rows)):
            say(f"The model cannot spell {' '.join(sorted(missing))}; those count as errors.")
        return self.score(clips) | {"left_out": len(problems)}

    def transcribe(self, samples: audio.Floats, rate: int) -> str:
        filterbank = self.description.filterbank
        features = filterbank(audio.resample(samples, rate, filterbank.sample_rate))
        features = features.astype(np.float16).astype(np.float32)  # as the cache stores them
        windows = (Clip("", normalised(window), [], 0) for window in _at_pauses(features))
        return " ".join(filter(None, (self._recognise([clip])[0][0] for clip in windows)))


def _at_pauses(features: audio.Floats) -> Iterator[audio.Floats]:
    """Windows of at most 20 s, cut at the quietest moment of their second half."""
    while len(features) > _WINDOW_FRAMES:
        start = _WINDOW_FRAMES // 2
        level = features[start:_WINDOW_FRAMES].mean(axis=1)
        quietest = np.convolve(level, np.ones(_PAUSE_FRAMES), "valid").argmin()
        cut = start + int(quietest) + _PAUSE_FRAMES // 2
        yield features[:cut]
        features = features[cut:]
    yield features
