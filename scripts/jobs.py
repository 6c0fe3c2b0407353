"""What the scripts and the tests share: a made-up corpus, and watching a run from outside."""

import json
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile

WORDS = {"do": 300, "re": 600, "mi": 1100, "fa": 1900, "so": 3000}


def speak(words: list[str], rng: np.random.Generator, hum_hz: float = 0) -> np.ndarray:
    """16 kHz audio in which each word is a tone, over a hum that tells the speaker."""
    parts = [gap := np.zeros(1600)]
    for word in words:
        t = np.arange(rng.integers(3200, 4800)) / 16000
        parts += [0.3 * np.sin(2 * np.pi * WORDS[word] * t) * np.hanning(len(t)), gap]
    samples = np.concatenate(parts)
    samples += 0.05 * np.sin(2 * np.pi * hum_hz * np.arange(len(samples)) / 16000)
    return (samples + rng.normal(0, 0.003, len(samples))).astype(np.float32)


def make_corpus(folder: Path, count: int, most_words: int = 5, speakers: int = 0) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(0), ["path,text" + ",speaker" * bool(speakers)]
    for number in range(count):
        words = rng.choice(list(WORDS), rng.integers(1, most_words + 1)).tolist()
        hum_hz = 4000 + 700 * (number % speakers) if speakers else 0
        soundfile.write(folder / f"clip{number}.wav", speak(words, rng, hum_hz), 16000)
        rows.append(f"clip{number}.wav,{' '.join(words)}" + f",{hum_hz} Hz" * bool(speakers))
    (folder / "list.csv").write_text("\n".join(rows) + "\n")
    return folder / "list.csv"


def step_lines(run: Path) -> list[dict]:
    """The whole lines of ``metrics.jsonl`` that stand for steps."""
    log = run / "metrics.jsonl"
    whole = log.read_text().split("\n")[:-1] if log.exists() else []
    return [line for line in map(json.loads, whole) if "step_seconds" in line]


def wait_until(condition: Callable[[], object], process: subprocess.Popen) -> bool:
    """False if the process ended first."""
    deadline = time.monotonic() + 180
    while not condition():
        if process.poll() is not None:
            return False
        if time.monotonic() > deadline:
            process.kill()
            raise TimeoutError("the run makes no progress")
        time.sleep(0.002)
    return True
