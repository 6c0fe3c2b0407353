"""Make the corpora of spoken digit strings that the synthesizers' figures are measured on."""

import argparse
from pathlib import Path

from halfstep.data.corpus import digits

PIPER_FILES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
}
# Played faster or slower, a voice has another pitch and another vocal tract.
SPEEDS = {"ljspeech": (0.85, 1.0, 1.18), "john": (0.87, 1.03, 1.22)}


def at_speed(voice: digits.Voice, speed: float) -> digits.Voice:
    """Return a voice that is ``voice`` played at another speed."""

    def speak(words, rng):
        samples, sample_rate = voice(words, rng)
        return samples, round(sample_rate * speed)

    return speak


def six_voices() -> dict[str, digits.Voice]:
    """Load both of Piper's voices, and return each at its three speeds."""
    voices = {}
    for name, file in PIPER_FILES.items():
        voice = digits.piper_voice(file)
        for speed in SPEEDS[name]:
            voices[f"{name}-{speed}"] = at_speed(voice, speed)
    return voices


def main() -> None:
    """Write the corpus that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--six-voices", action="store_true", help="instead of one")
    parser.add_argument("--strings", type=int, default=600, help="in the training split")
    arguments = parser.parse_args()

    if arguments.six_voices:
        voices = six_voices()
    else:
        voices = {"ljspeech": digits.piper_voice(PIPER_FILES["ljspeech"])}
    split_sizes = {"train": arguments.strings, "dev": 30, "test": 50}
    digits.make_corpus(arguments.out, split_sizes, voices)


if __name__ == "__main__":
    main()
