"""The demo's corpus: digit strings, spoken by a synthetic voice."""

import csv
import io
import random
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import soundfile

from halfstep.data.audio import Floats, piper, resample
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system.console import say, track
from halfstep.runtime.system.extras import install_command
from halfstep.runtime.system.files import write_atomically

# ruff: noqa: RUF001  # these are IPA letters
PHONEMES = {
    "zero": "zˈiəɹəʊ",
    "one": "wˈɒn",
    "two": "tˈuː",
    "three": "θɹˈiː",
    "four": "fˈɔː",
    "five": "fˈaɪv",
    "six": "sˈɪks",
    "seven": "sˈɛvən",
    "eight": "ˈeɪt",
    "nine": "nˈaɪn",
}
SAMPLE_RATE = 16000

_PIPER_NOISE_SCALE = 0.667
_PIPER_DURATION_NOISE = 0.6
_PEAK = 0.5

Voice = Callable[[Sequence[str], random.Random], tuple[Floats, int]]
"""Speaks some words with a random variation, and returns the samples and their rate."""


def piper_voice(file: str = piper.LJSPEECH) -> Voice:
    """Load one of Piper's voices from the model hub. Ten words need no phonemizer."""
    voice = piper.PiperVoice(file)

    def speak(words: Sequence[str], rng: random.Random) -> tuple[Floats, int]:
        phonemes = " ".join(PHONEMES[word] for word in words)
        samples = voice.speak(
            f"{phonemes}.",
            noise_scale=_PIPER_NOISE_SCALE,
            length_scale=rng.uniform(0.9, 1.2),
            duration_noise=_PIPER_DURATION_NOISE,
        )
        return samples, voice.sample_rate

    return speak


def espeak_voice(program: str) -> Voice:
    """Return a voice that runs the espeak executable ``program``."""

    def speak(words: Sequence[str], rng: random.Random) -> tuple[Floats, int]:
        speed = str(rng.randint(140, 190))  # words a minute
        pitch = str(rng.randint(35, 65))
        command = [program, "--stdout", "-v", "en", "-s", speed, "-p", pitch, " ".join(words)]
        wav = subprocess.run(command, capture_output=True, check=True).stdout
        samples, rate = soundfile.read(io.BytesIO(wav), dtype="float32")
        return samples, rate

    return speak


def find_voice() -> Voice:
    """Return Piper's voice if it can be loaded, and otherwise espeak's."""
    try:
        return piper_voice()
    except Exception as error:  # the hub, its HTTP client and onnxruntime each have their own kinds
        cause = first_line(error)
    program = shutil.which("espeak-ng") or shutil.which("espeak")
    if program:
        say(f"The Piper voice is not available ({cause}), so espeak-ng speaks instead.")
        return espeak_voice(program)
    raise UsageError(
        f"The demo needs a voice, and Piper's is not available ({cause}). Install espeak-ng (apt "
        "install espeak-ng, or brew install espeak-ng), or, where huggingface.co can be reached, "
        f"run: {install_command('onnxruntime huggingface_hub')}"
    )


def make_corpus(folder: Path, sizes: dict[str, int], voices: Mapping[str, Voice]) -> None:
    """Write a list for each split, and its audio. No string of 3 to 7 digits occurs twice."""
    rng = random.Random(0)
    seen: set[tuple[str, ...]] = set()
    speakers = list(voices)
    (folder / "wavs").mkdir(parents=True, exist_ok=True)
    for split, size in sizes.items():
        rows = io.StringIO()
        writer = csv.writer(rows)
        writer.writerow(["path", "text", "speaker"])
        for number in track(range(size), size, f"Speaking the {split} set"):
            words = _draw_new_digits(rng, seen)
            seen.add(words)
            speaker = speakers[number % len(speakers)]
            samples, sample_rate = voices[speaker](words, rng)
            samples = resample(samples, sample_rate, SAMPLE_RATE)
            name = f"wavs/{split}-{number:04d}.wav"
            soundfile.write(folder / name, samples * (_PEAK / np.abs(samples).max()), SAMPLE_RATE)
            writer.writerow([name, " ".join(words), speaker])
        write_atomically(folder / f"{split}.csv", rows.getvalue().encode())


def _draw_new_digits(rng: random.Random, seen: set[tuple[str, ...]]) -> tuple[str, ...]:
    while True:
        words = tuple(rng.choices(list(PHONEMES), k=rng.randint(3, 7)))
        if words not in seen:
            return words
