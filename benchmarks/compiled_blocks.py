"""What a CPU's fast paths gain: fixed shapes, weight copies and compiled blocks.

Each side trains on its own plan for AN4, so it pads as a real run does. A small model takes whole
epochs, since an eager pass also pays for the shapes that it has not seen. A large one repeats a few
of an epoch's steps, evenly spaced by length.
"""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
from timing import Row, median_and_range
from workloads import build_recipe, recipe_stepper

from halfstep import Examples
from halfstep.data.batching.shaped_plan import ShapedExamples
from halfstep.recipes.wav2vec2.recipe import DEFAULT_MODEL as DEFAULT_WAV2VEC2
from halfstep.recipes.whisper.recipe import DEFAULT_MODELS as DEFAULT_WHISPERS


@dataclass(frozen=True)
class Case:
    """A recipe, and how much of an epoch it is timed on."""

    recipe: str
    options: dict[str, object]
    batch_seconds: float
    steps: int | None = None
    """How many it repeats, or ``None`` for whole epochs."""


_SMALL = {"preset": "small"}
_WHISPER = {"start_from": DEFAULT_WHISPERS["cpu"], "language": "en", "narrow": True}

CASES = {
    "conformer": Case("conformer", _SMALL, batch_seconds=24),
    "mmi": Case("conformer-mmi", _SMALL, batch_seconds=24),
    "transducer": Case("conformer-rnnt", _SMALL, batch_seconds=24),
    "base": Case("conformer", {"preset": "base"}, batch_seconds=25, steps=3),
    "wav2vec2": Case("wav2vec2", {"start_from": DEFAULT_WAV2VEC2}, batch_seconds=10, steps=3),
    "whisper": Case("whisper", _WHISPER, batch_seconds=20, steps=3),
}


class _Side:
    """A recipe that trains with the fast paths, or without."""

    def __init__(self, case: Case, an4: Path, precision: str, is_compiled: bool) -> None:
        recipe = build_recipe(case.recipe, device="cpu", data=(an4,), **case.options)
        self.stepper = recipe_stepper(recipe, precision, lr_factor=0.1)
        self._case = case
        self._examples = recipe.data
        if is_compiled:
            with mock.patch.dict(os.environ, HALFSTEP_FAST_PATHS="on"):
                # The rule is applied where a run's batches are planned.
                self.stepper.batches(recipe.data, batch_seconds=case.batch_seconds)
            self._examples = ShapedExamples.of(recipe.data)

    def timed_steps(self, round_number: int) -> Iterator[float]:
        """Take a round's steps. Yield the time of each, over the seconds of audio in them all."""
        examples = self._examples
        epoch = 0 if self._case.steps else round_number
        steps = list(examples.plan(self._case.batch_seconds, seed=0, epoch=epoch))
        if self._case.steps:
            steps = _spaced(steps, examples, self._case.steps)
        audio_seconds = sum(examples.lengths[indices].sum() for indices in steps)
        for indices in steps:
            start = time.perf_counter()
            self.stepper.step(*examples.load([indices], seed=0, epoch=epoch))
            yield (time.perf_counter() - start) / audio_seconds


def _spaced(steps: list[np.ndarray], examples: Examples, count: int) -> list[np.ndarray]:
    by_length = sorted(steps, key=lambda indices: examples.lengths[indices].mean())
    places = (np.arange(count) + 0.5) * len(steps) / count
    return [by_length[int(place)] for place in places]


def _row(name: str, an4: Path, rounds: int) -> Row:
    case = CASES[name]
    eager = _Side(case, an4, "auto", is_compiled=False)
    list(eager.timed_steps(0))
    precision = eager.stepper.precision
    compiled = _Side(case, an4, precision, is_compiled=True)

    speedups = []
    compiling_seconds = 0.0
    for number in range(1, rounds + 1):
        start = time.perf_counter()
        list(compiled.timed_steps(number))  # which compiles the shapes that are new
        compiling_seconds += time.perf_counter() - start
        in_turn = zip(eager.timed_steps(number), compiled.timed_steps(number), strict=True)
        eager_time, compiled_time = np.sum(list(in_turn), axis=0)
        speedups.append(eager_time / compiled_time)

    paths = ", ".join(compiled.stepper._run.state.paths) or "no fast path"
    return Row(
        f"{name}, {precision}: speed with {paths}",
        f"{median_and_range(speedups)}; the untimed rounds took {compiling_seconds:.0f} s",
    )


def speedups(an4: Path, names: list[str], rounds: int) -> list[Row]:
    """Time the named cases with the fast paths and without, in turn."""
    return [_row(name, an4, rounds) for name in names]
