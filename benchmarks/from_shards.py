"""Training from shards, against the same clips as files.

As a script, it takes another number of clips.
"""

import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import shard_files
import soundfile
from timing import Row, order_of_round

from halfstep import Stepper
from halfstep.data.batching.plan import steps_per_epoch
from halfstep.recipes import building
from halfstep.recipes.conformer.options import ConformerOptions
from halfstep.runtime.system.console import table

_SAMPLE_RATE = 16000
_SECONDS = (4, 12)
_WORDS = ("north", "south", "east", "west", "river", "stone", "cloud", "field")
_SHARDS = 12
_BATCH_SECONDS = 60
_UNTIMED_STEPS = 2

_WRITERS = {
    "Parquet": partial(shard_files.write_parquet, group_rows=100),
    "Arrow": shard_files.write_arrow,
    "WebDataset": shard_files.write_webdataset,
    "NeMo": shard_files.write_nemo,
    "Shar": partial(shard_files.write_shar, audio_format="wav"),
}
_ALSO_SERVED = ("Parquet", "NeMo")


def speed(count: int = 600) -> list[Row]:
    """Train an epoch from each form, a step of each in turn, and compare their speeds."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(mock.patch.dict(os.environ, HALFSTEP_CACHE=str(folder / "cache")))
        server = stack.enter_context(shard_files.serving(folder))
        sources = {"files": _write_files(folder / "files", count)}
        clips = shard_files.clips_of(sources["files"])
        for name, write in _WRITERS.items():
            sources[name] = write(clips, folder / name, _SHARDS)
        for name in _ALSO_SERVED:
            sources[f"{name} over HTTP"] = Path(server.url, name)

        runs = {name: _Run(source, stack) for name, source in sources.items()}
        for number in range(min(run.epoch_steps for run in runs.values())):
            if number == _UNTIMED_STEPS:  # so that all fetching and decoding of shards is timed
                shutil.rmtree(folder / "cache/shards/data")
            for name in order_of_round(runs, number):
                runs[name].step(is_timed=number >= _UNTIMED_STEPS)

    of_files = runs.pop("files")
    rows = [Row("training from files, times real time", f"{of_files.speed:.0f}")]
    for name, run in runs.items():
        measure = f"training from {name}, share of the speed from files"
        rows.append(Row(measure, f"{run.speed / of_files.speed:.0%}"))
    return rows


class _Run:
    """The tiny Conformer, which leaves reading the largest share of a step. It has no workers."""

    def __init__(self, source: Path, stack: ExitStack) -> None:
        options = ConformerOptions(data=(source,), preset="tiny", device="cpu", durations="trust")
        recipe = building.build("conformer", options)
        self.epoch_steps = steps_per_epoch(recipe.data.lengths, _BATCH_SECONDS)
        self._stepper = Stepper(recipe.model, recipe.optimizer, recipe.loss, precision="fp32")
        self._batches = self._stepper.batches(
            recipe.data, batch_seconds=_BATCH_SECONDS, epochs=1, max_duration=100
        )
        stack.callback(self._batches.close)
        self._audio_seconds = 0.0
        self._seconds = 0.0

    def step(self, is_timed: bool) -> None:
        """Load the next step's clips, and train on them."""
        start = time.perf_counter()
        micro_batches = next(self._batches)
        self._stepper.step(*micro_batches)
        if is_timed:
            self._seconds += time.perf_counter() - start
            self._audio_seconds += sum(sum(batch.seconds) for batch in micro_batches)

    @property
    def speed(self) -> float:
        """The seconds of audio in a second."""
        return self._audio_seconds / self._seconds


def _write_files(folder: Path, count: int) -> Path:
    folder.mkdir()
    rng = np.random.default_rng(0)
    lines = ["path,text,duration"]
    for number, seconds in enumerate(rng.uniform(*_SECONDS, count).round(2).tolist()):
        noise = rng.normal(0, 0.1, round(seconds * _SAMPLE_RATE))
        soundfile.write(folder / f"clip{number}.wav", noise, _SAMPLE_RATE)
        text = " ".join(rng.choice(_WORDS, round(2 * seconds)))
        lines.append(f"clip{number}.wav,{text},{seconds}")
    (folder / "list.csv").write_text("\n".join(lines))
    return folder / "list.csv"


if __name__ == "__main__":
    print(table([Row("measure", "value"), *speed(*map(int, sys.argv[1:]))]))
