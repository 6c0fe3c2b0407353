"""A speaker encoder at work: from audio to embeddings."""

import dataclasses
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from halfstep.checkpoint import bundle, weights
from halfstep.data import audio
from halfstep.data.audio import BadAudio, Floats
from halfstep.data.batching.padding import stacked
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.utterance import Utterance
from halfstep.data.features.cache import FeatureCache
from halfstep.data.features.speaker import VoiceFeatures
from halfstep.engine.options import RunOptions
from halfstep.models.ge2e import SpeakerEncoder, SpeakerEncoderConfig, unit
from halfstep.recipes.capabilities import Embedder
from halfstep.recipes.store import config, description
from halfstep.runtime.system.console import track

FEATURES = VoiceFeatures()

_WINDOWS_AT_ONCE = 128
_LEAST_COVER = 0.75
_SILENCE = -27.0
_SILENT_PEAK = 1e-4


def read_shape(folder: Path) -> SpeakerEncoderConfig:
    return description.read(folder, lambda found: SpeakerEncoderConfig(**found["shape"]))


def shape_file(shape: SpeakerEncoderConfig) -> dict[str, bytes]:
    return description.file(shape=dataclasses.asdict(shape))


@dataclass
class Encoder(Embedder):
    model: SpeakerEncoder
    folder: Path | None = None

    @classmethod
    def create(cls, folder: Path, options: RunOptions) -> Self:
        """Make the model that the folder describes."""
        return cls(SpeakerEncoder(read_shape(folder), FEATURES.bands), folder)

    def embed(self, samples: Floats, sample_rate: int) -> Floats:
        """Give a recording's unit-length embedding. A silent one raises ``BadAudio``."""
        samples = audio.resample(samples, sample_rate, FEATURES.sample_rate)
        if np.abs(samples).max(initial=0) < _SILENT_PEAK:
            raise BadAudio("it is silent")
        features = FEATURES(samples).astype(np.float16).astype(np.float32)  # as the cache has them
        embedding: Floats = self.embed_features([features])[0]
        return embedding

    def files(self, name: str) -> dict[str, bytes]:
        """A model folder of that name, for a synthesizer to keep."""
        assert self.folder is not None
        with tempfile.TemporaryDirectory() as parent:
            bundle.write(
                folder := Path(parent, name), bundle.Bundle({}, {"model": weights.of(self.model)})
            )
            kept = (*folder.iterdir(), self.folder / config.FILE, self.folder / description.FILE)
            return {f"{name}/{path.name}": path.read_bytes() for path in kept}

    def voices(self, utterances: Sequence[Utterance], cache: FeatureCache) -> Recordings:
        return Recordings(utterances, cache.features([u.audio for u in utterances], FEATURES), None)

    def _windows(self, mels: Floats) -> list[Floats]:
        """Half-overlapping. The published model has always seen a short one filled with silence."""
        shape, size = self.model.shape, self.model.shape.window_frames
        starts = list(range(0, max(1, len(mels) - size // 2 + 1), size // 2))
        if len(starts) > 1 and len(mels) - 1 - starts[-1] < _LEAST_COVER * size:
            starts.pop()
        least = size if shape.pools == "last" else shape.stacked_frames
        windows = (mels[start : start + size] for start in starts)
        return [
            np.pad(w, ((0, max(least - len(w), 0)), (0, 0)), constant_values=_SILENCE)
            for w in windows
        ]

    @torch.no_grad()
    def embed_features(self, many: Iterable[Floats]) -> Floats:
        """Each clip's features as a unit vector: the mean of its windows'."""
        device = self.model.linear.weight.device
        sums, waiting = list[torch.Tensor](), list[tuple[int, Floats]]()

        def run() -> None:
            owners, windows = zip(*waiting, strict=True)
            found = self.model(stacked(windows).to(device), list(map(len, windows))).cpu()
            for owner, embedding in zip(owners, found, strict=True):
                sums[owner] += embedding
            waiting.clear()

        for owner, mels in enumerate(many):
            sums.append(torch.zeros(self.model.shape.embedding))
            for window in self._windows(mels):
                waiting.append((owner, window))
                if len(waiting) == _WINDOWS_AT_ONCE:
                    run()
        if waiting:
            run()
        return unit(torch.stack(sums)).numpy() if sums else np.zeros((0, 0), np.float32)

    def embed_all(self, voices: Recordings) -> Floats:
        return self.embed_features(
            map(voices.features.get, track(voices.rows, len(voices), "Embedding"))
        )
