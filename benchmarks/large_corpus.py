"""What two million utterances cost the ``train`` command, beside a thousand.

Memory is read from Linux's ``/proc``. As a script, it takes another number of utterances.
"""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from timing import Row

from halfstep.runtime.system.console import table

_SAMPLE_RATE = 16000
_CLIPS = 1000
_SECONDS = (4, 12)
_WORDS_PER_SECOND = 2.2
_VOCABULARY = 50_000
_RESTARTS = 3
_STEPS_BEFORE_MEMORY = 3


class Start(NamedTuple):
    """What one start of the command took."""

    seconds: float
    """From the command to the end of its first step."""
    megabytes: list[float]
    """The anonymous memory of the launcher, of each rank and of each worker, the largest first."""


def large_corpus(count: int = 2_000_000) -> list[Row]:
    """Time the first start and the restarts of ``conformer``, and measure each process's memory."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seconds = _write_audio(folder, count)
        small = _write_manifest(folder / "small.jsonl", seconds, _CLIPS)
        large = _write_manifest(folder / "large.jsonl", seconds, count)
        _start(small, devices=1)
        first = _start(large, devices=1)
        pairs = [(_start(small, devices=2), _start(large, devices=2)) for _ in range(_RESTARTS)]
        first_of_table = _start(_write_table(folder / "table.tsv", seconds, count), devices=1)

    delay = statistics.median(of_large.seconds - of_small.seconds for of_small, of_large in pairs)
    usual = statistics.median(of_small.seconds for of_small, _ in pairs)
    growth = max(
        large_process - small_process
        for of_small, of_large in pairs
        for small_process, large_process in zip(of_small.megabytes, of_large.megabytes, strict=True)
    )
    size = f"{count:,} utterances"
    return [
        Row(f"restart with {size}, seconds more than with 1,000", f"{delay:.1f} (on {usual:.1f})"),
        Row(f"restart with {size}, most MB more in a rank or a worker", f"{growth:.0f}"),
        Row(f"first start with {size}, NeMo manifest, seconds", f"{first.seconds:.0f}"),
        Row(f"first start with {size}, punctuated TSV, seconds", f"{first_of_table.seconds:.0f}"),
    ]


def _write_audio(folder: Path, count: int) -> list[float]:
    """Write clips of noise, and a link to their folder for each thousand of ``count``."""
    rng = np.random.default_rng(0)
    (folder / "clips").mkdir()
    noise = rng.normal(0, 0.1, _SECONDS[1] * _SAMPLE_RATE)
    lengths = (rng.uniform(*_SECONDS, _CLIPS) * _SAMPLE_RATE).astype(int).tolist()
    for number, length in enumerate(lengths):
        soundfile.write(folder / f"clips/{number:04}.wav", noise[:length], _SAMPLE_RATE)
    for speaker in range(count // _CLIPS + 1):
        (folder / f"speaker-{speaker:05}").symlink_to("clips")
    return [round(length / _SAMPLE_RATE, 3) for length in lengths]


def _rows(seconds: list[float], count: int) -> Iterator[tuple[str, float, list[str]]]:
    """Yield a path of its own for each row, its duration, and words that follow Zipf's law."""
    rng = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    vocabulary = np.array(
        ["".join(rng.choice(letters, size)) for size in rng.integers(2, 9, _VOCABULARY)], object
    )
    most_words = round(_SECONDS[1] * _WORDS_PER_SECOND)
    for first in range(0, count, _CLIPS):
        ranks = _VOCABULARY ** rng.random((min(_CLIPS, count - first), most_words))
        for number, words in enumerate(vocabulary[ranks.astype(int) - 1].tolist()):
            path = f"speaker-{first // _CLIPS:05}/{number:04}.wav"
            yield path, seconds[number], words[: round(seconds[number] * _WORDS_PER_SECOND)]


def _write_manifest(path: Path, seconds: list[float], count: int) -> Path:
    with path.open("w") as file:
        for audio, duration, words in _rows(seconds, count):
            entry = {"audio_filepath": audio, "duration": duration, "text": " ".join(words)}
            file.write(json.dumps(entry) + "\n")
    return path


def _write_table(path: Path, seconds: list[float], count: int) -> Path:
    with path.open("w") as file:
        file.write("path\ttext\tspeaker\tduration\n")
        for audio, duration, words in _rows(seconds, count):
            text = f"{' '.join(words[:4]).capitalize()}, {' '.join(words[4:])}."
            file.write(f"{audio}\t{text}\t{audio.partition('/')[0]}\t{duration}\n")
    return path


def _start(corpus: Path, devices: int) -> Start:
    """Start or resume the corpus's run, and stop it after a few steps."""
    run = corpus.with_suffix("")
    command = [sys.executable, "-m", "halfstep", "train", "conformer", corpus, "--out", run]
    command += ["--preset=tiny", "--precision=fp32", "--batch-seconds=60", "--max-duration=30"]
    command += ["--steps=100000", "--device=cpu", "--workers=1", f"--devices={devices}"]
    environment = os.environ | {"HALFSTEP_CACHE": str(corpus.parent / "cache")}
    earlier_steps = _steps_of(run)
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process:

            def wait_for(steps: int) -> None:
                while _steps_of(run) < earlier_steps + steps:
                    if process.poll() is not None:
                        log.seek(0)
                        raise RuntimeError(log.read().decode())
                    time.sleep(0.05)

            wait_for(1)
            seconds = time.perf_counter() - start
            wait_for(_STEPS_BEFORE_MEMORY)
            megabytes = sorted(map(_anonymous_megabytes, _family(process.pid)), reverse=True)
            process.send_signal(signal.SIGTERM)
    return Start(seconds, megabytes)


def _steps_of(run: Path) -> int:
    metrics = run / "metrics.jsonl"
    return metrics.read_text().count('"grad_norm"') if metrics.exists() else 0


def _family(pid: int) -> list[int]:
    """List a process and its descendants."""
    children = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):  # it has ended
            if f"\nPPid:\t{pid}\n" in status.read_text():
                children.append(int(status.parent.name))
    return [pid, *(descendant for child in children for descendant in _family(child))]


def _anonymous_megabytes(pid: int) -> float:
    """Give the memory that no file backs. A worker's includes what its rank shares."""
    [kilobytes] = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) * 1024 / 1e6


if __name__ == "__main__":
    print(table([Row("measure", "value"), *large_corpus(*map(int, sys.argv[1:]))]))
