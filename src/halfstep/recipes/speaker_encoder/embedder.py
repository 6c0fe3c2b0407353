"""A trained speaker encoder in use: from audio to embeddings."""

import dataclasses
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from halfstep.checkpoint import bundle, weights
from halfstep.data import audio
from halfstep.data.audio import Floats
from halfstep.data.batching.padding import pad_and_stack
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.records import Utterance
from halfstep.data.features.cache import FeatureCache
from halfstep.data.features.speaker import VoiceFeatures
from halfstep.engine.options import RunOptions
from halfstep.models.ge2e import SpeakerEncoder, SpeakerEncoderConfig, l2_normalise
from halfstep.recipes.capabilities import Embedder
from halfstep.recipes.exporting.onnx.capability import OnnxExporter, OnnxModel
from halfstep.recipes.speaker_encoder import onnx
from halfstep.recipes.store import description
from halfstep.recipes.store.config import FILE as RUN_CONFIG_FILE
from halfstep.runtime.system.console import track

FEATURES = VoiceFeatures()

_WINDOWS_PER_BATCH = 128
_MIN_LAST_WINDOW_SHARE = 0.75
_SILENT_LOG_MEL = -27.0


def read_config(folder: Path) -> SpeakerEncoderConfig:
    """Read the model's config from the ``model.json`` of a run or model folder."""
    return description.read(folder, lambda fields: SpeakerEncoderConfig(**fields["shape"]))


def config_files(config: SpeakerEncoderConfig) -> dict[str, bytes]:
    """Give ``model.json``, as an entry of ``Recipe.files``."""
    return description.file(shape=dataclasses.asdict(config))


def make_model(config: SpeakerEncoderConfig) -> SpeakerEncoder:
    """Make a model, with random weights."""
    return SpeakerEncoder(config, FEATURES.bands)


def voice_recordings(
    utterances: Sequence[Utterance], cache: FeatureCache, speeds: Sequence[float] = (1.0,)
) -> Recordings:
    """Give utterances with the features that a speaker encoder takes, at each of these speeds."""
    sources = [utterance.audio for utterance in utterances]
    return Recordings(utterances, cache.features(sources, FEATURES, speeds), None)


class _Window(NamedTuple):
    """Some ``(frames, bands)`` mels, and the index of the clip that they are from."""

    clip_index: int
    mels: Floats


@dataclass
class SpeakerEmbedder(Embedder, OnnxExporter):
    """A speaker encoder that embeds clips of any length."""

    model: SpeakerEncoder
    folder: Path | None = None
    """Where it was loaded from. A model that is being trained has none."""

    @classmethod
    def create(cls, folder: Path, options: RunOptions) -> Self:
        """Make the model that the folder describes."""
        return cls(make_model(read_config(folder)), folder)

    @property
    def config(self) -> SpeakerEncoderConfig:
        """The model's config."""
        return self.model.config

    def to_files(self, name: str) -> dict[str, bytes]:
        """Give the files of a model folder of that name, for a synthesizer to keep."""
        assert self.folder is not None
        with tempfile.TemporaryDirectory() as parent:
            copy = Path(parent, name)
            bundle.write(copy, bundle.Bundle({}, {"model": weights.host_copies(self.model)}))
            paths = [*copy.iterdir(), self.folder / RUN_CONFIG_FILE, self.folder / description.FILE]
            return {f"{name}/{path.name}": path.read_bytes() for path in paths}

    def embed(self, samples: Floats, sample_rate: int) -> Floats:
        """Give a recording's unit-length embedding. A silent one raises ``BadAudio``."""
        audio.require_sound(samples)
        samples = audio.resample(samples, sample_rate, FEATURES.sample_rate)
        features = FEATURES(samples).astype(np.float16).astype(np.float32)  # as the cache has them
        embedding: Floats = self.embed_features([features])[0]
        return embedding

    def onnx_model(self) -> OnnxModel:
        """Give the encoder, with its features and its windows."""
        return onnx.onnx_model(self.model, _MIN_LAST_WINDOW_SHARE, _SILENT_LOG_MEL)

    def embed_all(self, voices: Recordings) -> Floats:
        """Give the ``(rows, embedding)`` embeddings of all usable recordings, showing progress."""
        return self.embed_rows(voices, track(voices.rows, len(voices), "Embedding"))

    def embed_rows(self, voices: Recordings, rows: Iterable[int]) -> Floats:
        """Give the ``(rows, embedding)`` embeddings of some recordings."""
        return self.embed_features(voices.features.get(row) for row in rows)

    @torch.no_grad()
    def embed_features(self, clips: Iterable[Floats]) -> Floats:
        """Turn each clip's ``(frames, bands)`` mels into a unit vector: its windows' mean."""
        sums: list[Tensor] = []
        batch: list[_Window] = []
        for clip_index, mels in enumerate(clips):
            sums.append(torch.zeros(self.config.embedding))
            for window in self._split_into_windows(mels):
                batch.append(_Window(clip_index, window))
                if len(batch) == _WINDOWS_PER_BATCH:
                    self._add_embeddings(batch, sums)
                    batch = []
        if batch:
            self._add_embeddings(batch, sums)
        if not sums:
            return np.zeros((0, 0), np.float32)
        return l2_normalise(torch.stack(sums)).numpy()

    def _add_embeddings(self, batch: Sequence[_Window], sums: list[Tensor]) -> None:
        """Embed a batch of windows, and add each embedding to the sum of its clip."""
        mels = pad_and_stack([window.mels for window in batch]).to(self.model.linear.weight.device)
        lengths = [len(window.mels) for window in batch]
        embeddings = self.model(mels, lengths).cpu()
        for window, embedding in zip(batch, embeddings, strict=True):
            sums[window.clip_index] += embedding

    def _split_into_windows(self, mels: Floats) -> list[Floats]:
        """Split mels into half-overlapping windows, without a last one that is too short."""
        size = self.config.window_frames
        hop = size // 2
        starts = list(range(0, max(1, len(mels) - hop + 1), hop))
        if len(starts) > 1 and len(mels) - 1 - starts[-1] < _MIN_LAST_WINDOW_SHARE * size:
            starts.pop()

        # The published model takes its last state, and has always seen a short window filled up
        # with silence. One that takes the mean needs only the frames of one step.
        min_frames = size if self.config.pools == "last" else self.config.stacked_frames
        windows = []
        for start in starts:
            window = mels[start : start + size]
            padding = max(min_frames - len(window), 0)
            windows.append(np.pad(window, ((0, padding), (0, 0)), constant_values=_SILENT_LOG_MEL))
        return windows
