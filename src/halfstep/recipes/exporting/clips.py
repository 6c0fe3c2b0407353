"""Finding a few clips to compare an export on."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from halfstep.data import audio
from halfstep.data.audio import BadAudio, Floats
from halfstep.data.audio.source import Source
from halfstep.engine.options import RunOptions
from halfstep.recipes.common import corpora, hf_checkpoints
from halfstep.recipes.store import saved
from halfstep.recipes.store.config import RunConfig
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import remote
from halfstep.runtime.system.console import say

_CLIPS = 3
_MOST_TRIED = 30
_MAX_SECONDS = 15
"""Less than a usual recogniser's window, so that no program cuts a clip in its own way."""
_SENTENCES = (
    "Please call me in the morning.",
    "The train to the city leaves at seven, and it is never late.",
    "She put the green book back on the table.",
)
_SPEAKING_SECONDS = 30


@dataclass(frozen=True)
class Clips:
    """Some mono clips at one sample rate."""

    samples: Sequence[Floats]
    origin: str
    """Follows "3 clips" in a sentence."""
    is_speech: bool = True
    unit: str = "clip"
    """What one of them is called. A synthesizer gets sentences, each as its symbols' ids."""

    def cut_to(self, length: int) -> Self:
        """Keep at most that many samples of each."""
        return replace(self, samples=[samples[:length] for samples in self.samples])


def given(paths: Sequence[Path], options: RunOptions, rate: int) -> Clips:
    """Take clips from the audio files or the corpora in ``--compare-on``."""
    recordings = [path for path in paths if path.suffix.lower() in audio.EXTENSIONS]
    samples = []
    for path in recordings:
        try:
            samples.append(_beginning_of(Source(path), rate))
        except BadAudio as cause:
            raise UsageError(f"Cannot use {path} of --compare-on: {cause}.") from None
    lists = tuple(path for path in paths if path not in recordings)
    if lists:
        corpus = corpora.for_scoring(replace(options, data=lists), "all", needs_text=False)
        samples += _some_of([utterance.audio for utterance in corpus.utterances], rate)
    if not samples:
        raise UsageError("--compare-on has no clip that can be read. 'halfstep check' says why.")
    return Clips(samples, "that were given")


def found(model: Path, rate: int) -> Clips:
    """Take clips of the run's own data, or else synthetic speech, or else generated sounds."""
    samples = _of_run(model, rate)
    if samples:
        return Clips(samples, "of the run's data")
    samples = _spoken(rate)
    if samples:
        return Clips(samples, "of English from espeak-ng")
    return Clips([_hum(seconds, rate) for seconds in (1, 2.5)], "of generated sound", False)


def _of_run(model: Path, rate: int) -> list[Floats]:
    if hf_checkpoints.is_transformers_model(model):
        return []
    # A run folder may come from anyone, so it cannot have commands run, or a server asked.
    options = RunConfig.read(saved.folder_of(model)).options_as(RunOptions)
    reader = corpora.reader(replace(options, allow_commands=False), needs_text=False)
    for paths in filter(None, (options.valid, options.data)):
        if any(remote.is_url(path) or remote.is_hub_name(path) for path in paths):
            continue
        with suppress(UsageError, OSError):
            utterances = reader.split(paths, "dev", "test", "train", or_all=True).utterances
            samples = _some_of([utterance.audio for utterance in utterances], rate)
            if samples:
                return samples
    say("The run's data cannot be read here. To compare on your own speech, give --compare-on.")
    return []


def _some_of(sources: Sequence[Source], rate: int) -> list[Floats]:
    """Read clips from all over a corpus, and skip those that cannot be read."""
    stride = max(len(sources) // _CLIPS, 1)
    offsets = range(min(stride, _MOST_TRIED // _CLIPS))
    spread = [source for offset in offsets for source in sources[offset::stride]]
    samples: list[Floats] = []
    for source in spread:
        with suppress(BadAudio):
            samples.append(_beginning_of(source, rate))
        if len(samples) == _CLIPS:
            break
    return samples


def _beginning_of(source: Source, rate: int) -> Floats:
    samples = _first_samples(audio.stream(source, rate, float("inf")), _MAX_SECONDS * rate)
    audio.require_sound(samples)
    return samples


def _first_samples(blocks: Iterable[Floats], count: int) -> Floats:
    samples = np.zeros(0, np.float32)
    for block in blocks:
        samples = np.concatenate([samples, block])
        if len(samples) >= count:
            break
    return samples[:count]


def _spoken(rate: int) -> list[Floats]:
    """Have espeak-ng say a few sentences, if it is installed."""
    program = shutil.which("espeak-ng")
    if program is None:
        return []
    samples = []
    failures = (OSError, subprocess.SubprocessError, BadAudio)
    with tempfile.TemporaryDirectory() as folder, suppress(*failures):
        path = Path(folder, "speech.wav")
        for sentence in _SENTENCES:
            command = [program, "-v", "en-us", "-s", "150", "-w", str(path), sentence]
            subprocess.run(command, check=True, capture_output=True, timeout=_SPEAKING_SECONDS)
            samples.append(_beginning_of(Source(path), rate))
    return samples


def _hum(seconds: float, rate: int) -> Floats:
    """Make a buzz that rises in pitch and swells four times a second, over a little noise."""
    times = np.arange(int(seconds * rate)) / rate
    cycles = 110 * times + 20 * times**2
    buzz = (cycles % 1 - 0.5) * np.sin(4 * np.pi * times) ** 2
    noise = np.random.default_rng(0).normal(0, 0.003, len(times))
    return np.asarray(0.3 * buzz + noise, np.float32)
