"""What the scripts and the tests share: a made-up corpus, and watching a run from outside."""

import json
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile

SAMPLE_RATE = 16000
WORDS = {"do": 300, "re": 600, "mi": 1100, "fa": 1900, "so": 3000}
"""Each word's tone, in Hz."""

_GAP_SAMPLES = 1600
_WORD_SAMPLES = (3200, 4800)
"""The range that a word's length is drawn from."""
_PATIENCE_SECONDS = 180


def speak(words: list[str], rng: np.random.Generator, hum_hz: float = 0) -> np.ndarray:
    """Make 16 kHz audio in which each word is a tone, over a hum that identifies the speaker."""
    gap = np.zeros(_GAP_SAMPLES)
    parts = [gap]
    for word in words:
        times = np.arange(rng.integers(*_WORD_SAMPLES)) / SAMPLE_RATE
        tone = 0.3 * np.sin(2 * np.pi * WORDS[word] * times) * np.hanning(len(times))
        parts += [tone, gap]
    samples = np.concatenate(parts)
    hum = 0.05 * np.sin(2 * np.pi * hum_hz * np.arange(len(samples)) / SAMPLE_RATE)
    noise = rng.normal(0, 0.003, len(samples))
    return (samples + hum + noise).astype(np.float32)


def make_corpus(folder: Path, count: int, most_words: int = 5, speakers: int = 0) -> Path:
    """Write ``count`` clips of tones, the same on every call, and return the path of their list.

    With ``speakers``, they take turns, and the list has a column for them.
    """
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    lines = ["path,text,speaker" if speakers else "path,text"]
    for number in range(count):
        word_count = rng.integers(1, most_words + 1)
        words = rng.choice(list(WORDS), word_count).tolist()
        cells = [f"clip{number}.wav", " ".join(words)]
        hum_hz = 0
        if speakers:
            hum_hz = 4000 + 700 * (number % speakers)
            cells.append(f"{hum_hz} Hz")
        soundfile.write(folder / f"clip{number}.wav", speak(words, rng, hum_hz), SAMPLE_RATE)
        lines.append(",".join(cells))
    clip_list = folder / "list.csv"
    clip_list.write_text("\n".join(lines) + "\n")
    return clip_list


def step_lines(run: Path) -> list[dict]:
    """Read the steps' records from a run's ``metrics.jsonl``, which may still be being written."""
    log = run / "metrics.jsonl"
    if not log.exists():
        return []
    whole_lines = log.read_text().split("\n")[:-1]
    records = [json.loads(line) for line in whole_lines]
    return [record for record in records if "step_seconds" in record]


def wait_until(condition: Callable[[], object], process: subprocess.Popen) -> bool:
    """Wait until the condition holds and return True, or return False if the process ends first.

    After three minutes it kills the process, and raises ``TimeoutError``.
    """
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if process.poll() is not None:
            return False
        if time.monotonic() > deadline:
            process.kill()
            raise TimeoutError("the run makes no progress")
        time.sleep(0.002)
    return True
