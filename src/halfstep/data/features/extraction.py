"""Computing one source's features, in the form in which the cache stores them."""

from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from halfstep.data import audio
from halfstep.data.audio.source import Source

MAX_UTTERANCE_SECONDS = 300.0

StoredFrames = NDArray[Any]
"""``(frames, bands)`` in an extractor's ``stored_as``."""


class Extractor(Protocol):
    """Turns ``(samples,)`` into ``(frames, bands)``. Its ``repr`` keys the cache."""

    @property
    def sample_rate(self) -> int:
        """The sample rate that it expects."""

    @property
    def bands(self) -> int:
        """The number of values in a frame."""

    @property
    def frames_per_second(self) -> float:
        """The frame rate of its output."""

    @property
    def stored_as(self) -> type:
        """The 16-bit NumPy type in which its output is cached."""

    def __call__(self, samples: audio.Floats) -> audio.Floats: ...


def extract(source: Source, extractor: Extractor, speeds: Sequence[float]) -> list[StoredFrames]:
    """Compute the features of ``source`` at each speed, or raise ``BadAudio``."""
    if source.path.suffix == ".npy" and not source.command:
        if not hasattr(extractor, "load"):
            raise audio.BadAudio(
                "it is a mel file, which only the recipes tacotron2 and tacotron take"
            )
        return [extractor.load(source.path).astype(extractor.stored_as)] * len(speeds)

    samples, sample_rate = audio.read(source, MAX_UTTERANCE_SECONDS)
    versions: list[StoredFrames] = []
    for speed in speeds:
        # Speeding up is resampling from a sample rate that is declared higher than it is.
        resampled = audio.resample(samples, sample_rate * speed, extractor.sample_rate)
        versions.append(extractor(resampled).astype(extractor.stored_as))
    return versions
