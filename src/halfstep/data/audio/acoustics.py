"""Recorded noise and reverberation. It draws from NumPy's global generator, which is seeded."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from halfstep.data.audio import reading
from halfstep.data.audio.sound_folders import SoundFolders
from halfstep.data.audio.source import BadAudio, Floats, Source
from halfstep.runtime.errors import UsageError

_MOST_DRAWS = 64
_SILENT_DEVIATION = 1e-5
"""Under a third of the smallest step of 16 bits."""
_PROBES = 8
_PROBE_SECONDS = 2.0
_CHECK_RATE = 16000
_MOST_UNDECLARED_SECONDS = 600.0

_MOST_RESPONSE_FILE_SECONDS = 60.0
_MOST_RESPONSE_SECONDS = 2.0
_DIRECT_PATH_LEVEL = 0.5
"""The direct path is the first peak that has this share of the highest, which may be an echo."""
_LEAST_DECAY = 3.0
"""A response has at least this many times more energy in its first half than in its second."""
_SHORTEST_JUDGED_SECONDS = 0.25

_RESPONSE_NAME = re.compile(r"(?<![a-z])rirs?(?![a-z])")


class Noises(SoundFolders):
    """The recordings of ``--noise``."""

    flag = "--noise"
    kind = "noise recording"

    def __init__(self, folders: Sequence[Path]) -> None:
        self._seconds: dict[Path, float] = {}
        super().__init__(folders)
        # A long recording has more to offer, but must not drown out the others.
        self._cumulative_weights = np.sqrt(self.sizes).cumsum()

    def is_other_kind(self, name: Path) -> bool:
        """Know an impulse response by its name."""
        return bool(_RESPONSE_NAME.search(name.as_posix().lower())) and not _is_named_noise(name)

    def check(self, path: Path) -> None:
        """Raise ``BadAudio`` unless there is sound at one of a few places."""
        for place in np.linspace(0, 1, _PROBES).tolist():
            samples, _ = self._stretch(path, _PROBE_SECONDS, place)
            if samples.std() > _SILENT_DEVIATION:
                return
        raise BadAudio("it is silent")

    def draw(self, length: int, rate: int) -> Floats | None:
        """Draw ``(length,)`` samples of deviation 1, or ``None`` if only silence comes up."""
        failures = []
        for _ in range(_MOST_DRAWS):
            which, place = np.random.random(2).tolist()
            weights = self._cumulative_weights
            path = self.paths[int(np.searchsorted(weights, which * weights[-1]))]
            try:
                samples, own_rate = self._stretch(path, length / rate, place)
            except BadAudio as cause:
                _require_present(path, self.flag)
                failures.append(f"{path}: {cause}")
                continue
            samples = reading.resample(samples, own_rate, rate)
            if len(samples) < length - 1:  # all of a short file, which is repeated
                samples = np.roll(samples, int(place * len(samples)))
            samples = np.resize(samples, length)
            if samples.std() > _SILENT_DEVIATION:
                return np.asarray((samples - samples.mean()) / samples.std(), np.float32)
        if len(failures) == _MOST_DRAWS:
            raise UsageError(f"The files of {self.flag} cannot be read. {failures[0]}.")
        return None

    def _stretch(self, path: Path, seconds: float, place: float) -> tuple[Floats, int]:
        """Read so many seconds, from ``place`` of the way through the file, or all of it."""
        if path not in self._seconds:
            self._seconds[path] = reading.declared_seconds(path) or _decoded_seconds(path)
        spare = self._seconds[path] - seconds
        start = place * spare
        source = Source(path, start, start + seconds) if spare > 0 else Source(path)
        clip = reading.load(source, max_seconds=seconds + 1)
        return clip.samples, clip.sample_rate


def _decoded_seconds(path: Path) -> float:
    """Measure a file whose header has no length. Of a long one, only the start is used."""
    try:
        clip = reading.load(Source(path), _MOST_UNDECLARED_SECONDS)
    except BadAudio:
        if reading.reaches(path, _MOST_UNDECLARED_SECONDS):
            return _MOST_UNDECLARED_SECONDS
        raise
    return len(clip.samples) / clip.sample_rate


class Response(NamedTuple):
    """A room's impulse response."""

    samples: Floats
    delay: int
    """The position of the direct path."""


class Rooms(SoundFolders):
    """The impulse responses of ``--reverb``."""

    flag = "--reverb"
    kind = "impulse response"

    def is_other_kind(self, name: Path) -> bool:
        """Know a noise recording by its name."""
        return _is_named_noise(name)

    def check(self, path: Path) -> None:
        """Raise ``BadAudio`` unless it is an impulse response."""
        _read_response(path, _CHECK_RATE)

    def draw(self, rate: int) -> Response:
        """Draw a response, at this sample rate."""
        for _ in range(_MOST_DRAWS):
            path = self.paths[np.random.randint(len(self.paths))]
            try:
                return _read_response(path, rate)
            except BadAudio as cause:
                _require_present(path, self.flag)
                failure = f"{path}: {cause}"
        raise UsageError(f"Hardly any file of {self.flag} is usable. {failure}.")


def _read_response(path: Path, rate: int) -> Response:
    """Read the first channel: a mix of microphones would have several direct paths."""
    seconds = reading.declared_seconds(path) or 0
    if seconds > _MOST_RESPONSE_FILE_SECONDS:
        raise BadAudio(f"it lasts {seconds:.0f} s, so it is no impulse response")
    clip = reading.load(Source(path, channel=0), _MOST_RESPONSE_FILE_SECONDS)
    if not clip.samples.any():
        raise BadAudio("it is silent")
    if not _dies_away(clip.samples, clip.sample_rate):
        raise BadAudio("its sound does not die away, so it is no impulse response")
    margin = np.zeros(clip.sample_rate // 100, np.float32)  # for the resampler's ringing
    padded = np.concatenate([margin, clip.samples / np.abs(clip.samples).max(), margin])
    samples = reading.resample(padded, clip.sample_rate, rate)
    delay = _direct_path(samples)
    return Response(samples[: delay + round(_MOST_RESPONSE_SECONDS * rate)], delay)


def _direct_path(samples: Floats) -> int:
    levels = np.abs(samples)
    position = int(np.argmax(levels >= _DIRECT_PATH_LEVEL * levels.max()))
    while position + 1 < len(levels) and levels[position + 1] > levels[position]:
        position += 1
    return position


def _dies_away(samples: Floats, rate: int) -> bool:
    energies = np.square(samples[_direct_path(samples) :], dtype=np.float64)
    if len(energies) < _SHORTEST_JUDGED_SECONDS * rate:
        return True
    middle = len(energies) // 2
    return bool(energies[:middle].sum() >= _LEAST_DECAY * energies[middle:].sum())


def _is_named_noise(name: Path) -> bool:
    return "noise" in name.stem.lower()


def _require_present(path: Path, flag: str) -> None:
    if not path.exists():
        raise UsageError(f"{path} of {flag} has gone during the run. Restore it and run again.")


class Disturbance(NamedTuple):
    """What is to be done to one clip."""

    reverb: bool
    noise: bool


@dataclass(frozen=True, kw_only=True)
class Acoustics:
    """Puts some clips into a room, and adds noise to some."""

    noises: Noises | None
    rooms: Rooms | None
    noise_share: float
    reverb_share: float
    snr_db: tuple[float, float]

    def record(self) -> dict[str, Any]:
        """Describe the recordings, so that a resume notices other ones."""
        by_flag = {"noise": self.noises, "reverb": self.rooms}
        return {
            name: {"files": len(sounds.paths), "digest": sounds.digest}
            for name, sounds in by_flag.items()
            if sounds
        }

    def draw(self) -> Disturbance:
        """Decide what a clip gets, before its audio is read."""
        for_reverb, for_noise = np.random.random(2).tolist()
        return Disturbance(
            reverb=self.rooms is not None and for_reverb < self.reverb_share,
            noise=self.noises is not None and for_noise < self.noise_share,
        )

    def apply(self, samples: Floats, rate: int, disturbance: Disturbance) -> Floats:
        """Disturb ``(samples,)``. Its length, its timing and the speech's level stay."""
        level = float(samples.std()) if len(samples) else 0.0
        if not level or not any(disturbance):
            return samples
        full_scale = max(float(np.abs(samples).max()), 1.0)
        if self.rooms and disturbance.reverb:
            samples = _convolved(samples, self.rooms.draw(rate))
            samples *= level / max(float(samples.std()), 1e-12)
        if self.noises and disturbance.noise:
            gain = level * 10 ** (-np.random.uniform(*self.snr_db) / 20)
            noise = self.noises.draw(len(samples), rate)
            if noise is not None:
                samples = samples + np.float32(gain) * noise
        peak = float(np.abs(samples).max())
        return samples * np.float32(full_scale / peak) if peak > full_scale else samples


def _convolved(samples: Floats, response: Response) -> Floats:
    """Convolve, and cut out the part that lines up with the dry samples."""
    size = 1 << (len(samples) + len(response.samples)).bit_length()
    spectrum = np.fft.rfft(samples, size) * np.fft.rfft(response.samples, size)
    wet = np.fft.irfft(spectrum, size)
    return wet[response.delay : response.delay + len(samples)].astype(np.float32)
