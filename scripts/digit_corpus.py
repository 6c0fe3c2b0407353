"""Make the corpora of spoken digit strings that the synthesizers' figures are measured on."""

import argparse
from pathlib import Path

from halfstep.data.corpus import digits

FILES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
}
# Played faster or slower, a voice has another pitch and another vocal tract.
SPEEDS = {"ljspeech": (0.85, 1.0, 1.18), "john": (0.87, 1.03, 1.22)}


def at_speed(voice: digits.Voice, speed: float) -> digits.Voice:
    def speak(words, rng):
        samples, rate = voice(words, rng)
        return samples, round(rate * speed)

    return speak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--six-voices", action="store_true")
    parser.add_argument("--strings", type=int, default=600, help="in the training split")
    arguments = parser.parse_args()
    piper = {
        name: digits.piper_voice(FILES[name]) for name in list(FILES)[: 1 + arguments.six_voices]
    }
    six = {f"{n}-{speed}": at_speed(piper[n], speed) for n in piper for speed in SPEEDS[n]}
    sizes = {"train": arguments.strings, "dev": 30, "test": 50}
    digits.make_corpus(arguments.out, sizes, six if arguments.six_voices else piper)
