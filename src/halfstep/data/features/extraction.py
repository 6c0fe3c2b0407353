"""Computing one source's features, in the form in which the cache stores them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from halfstep.data import audio
from halfstep.data.audio.levels import Repair
from halfstep.data.audio.reading import Clip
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


class Extracted(NamedTuple):
    """A source's features at each speed, and what its audio needed."""

    versions: list[StoredFrames]
    repairs: Repair

    @property
    def has_frames(self) -> bool:
        """Whether the values are there, and not only their lengths."""
        return bool(self.versions[0].shape[1])

    def lengths_only(self) -> "Extracted":
        """Give a copy whose frames have no bands, and so cost nothing to send."""
        return Extracted([version[:, :0].copy() for version in self.versions], self.repairs)


def extract(source: Source, extractor: Extractor, speeds: Sequence[float]) -> Extracted:
    """Compute the features of ``source`` at each speed, or raise ``BadAudio``."""
    if _is_mel_file(source):
        if not hasattr(extractor, "load"):
            raise audio.BadAudio(
                "it is a mel file, which only the recipes tacotron2 and tacotron take"
            )
        mels = extractor.load(source.path).astype(extractor.stored_as)
        return Extracted([mels] * len(speeds), Repair.NONE)

    clip = _load(source)
    versions: list[StoredFrames] = []
    for speed in speeds:
        resampled = _at_speed(clip, extractor, speed)
        versions.append(extractor(resampled).astype(extractor.stored_as))
    return Extracted(versions, clip.repairs)


def samples_at(source: Source, extractor: Extractor, speed: float) -> audio.Floats:
    """Give the samples that ``extract`` computes the features of, or raise ``BadAudio``."""
    return _at_speed(_load(source), extractor, speed)


def _at_speed(clip: Clip, extractor: Extractor, speed: float) -> audio.Floats:
    # Speeding up is resampling from a sample rate that is declared higher than it is.
    return audio.resample(clip.samples, clip.sample_rate * speed, extractor.sample_rate)


def is_read_plainly(source: Source) -> bool:
    """Tell whether a source is usable, and its samples are the mean of libsndfile's channels."""
    if _is_mel_file(source):
        return True
    try:
        clip = _load(source)
    except audio.BadAudio:
        return False
    return clip.by_libsndfile and not clip.repairs


def _is_mel_file(source: Source) -> bool:
    return source.path.suffix == ".npy" and not source.command


def _load(source: Source) -> Clip:
    clip = audio.load(source, MAX_UTTERANCE_SECONDS)
    audio.require_sound(clip.samples)
    return clip
