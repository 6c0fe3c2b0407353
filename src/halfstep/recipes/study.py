"""The precision study: what runs that differ only in precision and seed have come to."""

import json
import statistics as averages
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.checkpoint import bundle
from halfstep.checkpoint.store import KEEP_LAST, Store
from halfstep.data.batching.plan import EpochPlan, MicroBatcher
from halfstep.data.corpus.utterance import Corpus
from halfstep.decoding import statistics
from halfstep.engine.autotune.batch_size import find_max_duration
from halfstep.engine.options import RunOptions
from halfstep.engine.step.runner import PassConfig, Runner
from halfstep.engine.stepper import Stepper
from halfstep.logs.journal import EVENTS
from halfstep.recipes import building, registry
from halfstep.recipes.common import language_models
from halfstep.recipes.common.assessment import Assessment, assess
from halfstep.recipes.common.ctc import CtcRecogniser
from halfstep.recipes.common.options import SearchOptions
from halfstep.recipes.store import saved
from halfstep.runtime.system import hardware, memory
from halfstep.runtime.system.console import say

_REPLAYS = {"overflow", "precision", "memory", "data", "divergence"}
_CPU_ROOM_BYTES = 256_000_000
_TIMED_STEPS, _ROUNDS = 8, 4


@dataclass(frozen=True)
class Study:
    recipe: str
    options: RunOptions
    """``out`` is the study's folder, and ``seed`` the first seed."""
    precisions: Sequence[str]
    """The first is the one that the others are compared with."""
    seeds: int
    asked: SearchOptions

    @property
    def folder(self) -> Path:
        assert self.options.out is not None
        return self.options.out

    def runs(self, precisions: Sequence[str] = ()) -> list[RunOptions]:
        first = self.options.seed or 0
        chosen: Sequence[Any] = precisions or self.precisions
        return [
            replace(
                self.options, precision=name, seed=seed, out=self.folder / f"{name}-seed-{seed}"
            )
            for seed in range(first, first + self.seeds)
            for name in chosen
        ]

    def results(self, test: Corpus) -> dict[str, Any]:
        found = {p: [self._assessed(run, test) for run in self.runs([p])] for p in self.precisions}
        rows, speeds = [], self._speeds()
        limit, largest = self._largest_batches()
        for precision, runs in found.items():
            wers = {
                stage: _wer(
                    [run[stage] for run in runs], [r[stage] for r in found[self.precisions[0]]]
                )
                for stage in runs[0]
            }
            rows.append(
                {"precision": precision, "wer": wers, "audio_seconds_a_second": speeds[precision]}
                | {"largest_batch_seconds": largest[precision]}
                | _steps([run.out for run in self.runs([precision]) if run.out])
            )
        machine = hardware.describe(hardware.pick_device(self.options.device))
        return {"recipe": self.recipe, "seeds": self.seeds, "hardware": machine} | {
            "memory_limit": limit,
            "precisions": rows,
        }

    def _assessed(self, run: RunOptions, test: Corpus) -> dict[str, Assessment]:
        assert run.out is not None
        store = Store(run.out)
        steps = store.steps()
        mean = self.folder / "averaged" / f"{run.out.name}-step-{steps[-1]}"
        if not mean.exists():
            saved.average(run.out, min(KEEP_LAST, len(steps)), mean)
        plain = replace(self.asked, rescore_lm=None)
        stages = {"last": (store.path(steps[-1]), plain), "averaged": (mean, plain)}
        loaded = registry.spec(self.recipe).loaded
        if loaded and issubclass(loaded, CtcRecogniser):
            own = None if loaded.needs_search else self._language_model(3)
            larger = self.asked.rescore_lm or self._language_model(4)
            stages["rescored"] = mean, replace(plain, lm=plain.lm or own, rescore_lm=larger)
        say(f"Scoring {run.out}.")
        scoring = RunOptions(
            device=run.device,
            cache_size=run.cache_size,
            allow_commands=run.allow_commands,
            encoding=run.encoding,
        )
        return {
            stage: assess(model, scoring, test, asked, self.recipe)
            for stage, (model, asked) in stages.items()
        }

    def _language_model(self, order: int) -> Path:
        if not (path := self.folder / f"{order}-gram.arpa").exists():
            language_models.write(
                self.options.data,
                order,
                path,
                hold_some=not self.options.valid,
                encoding=self.options.encoding,
            )
        return path

    def _speeds(self) -> dict[str, float]:
        """Whole steps on one device, by turns, since a machine's speed drifts over hours of runs.

        Each round has new batches, as training has, and the first round only warms up.
        """
        options = replace(self.options, out=None)
        recipe, steppers, cuts = building.build(self.recipe, options), {}, {}
        for name in self.precisions:
            parts = recipe.model, recipe.optimizer, recipe.loss, name, lambda step: 1e-3
            steppers[name] = Stepper(
                *parts,
                recipe.clip_norm,
                split=recipe.split,
                activation_checkpointing=options.activation_checkpointing,
                deterministic=options.deterministic,
            )
            cuts[name] = _cut_of(self.runs([name])[0].out)
        lengths = recipe.data.lengths
        plan = EpochPlan(lengths, options.batch_seconds or recipe.batch_seconds, 0, 0)
        rates: dict[str, list[float]] = {name: [] for name in steppers}
        for first in range(0, (1 + _ROUNDS) * _TIMED_STEPS, _TIMED_STEPS):
            chosen = [plan[index % len(plan)] for index in range(first, first + _TIMED_STEPS)]
            for name, stepper in steppers.items():
                steps = [recipe.data.load(cuts[name](rows, lengths), 0, 0) for rows in chosen]
                start = time.perf_counter()
                seconds = sum(stepper.step(*batches).audio_seconds for batches in steps)
                hardware.synchronize(recipe.device)
                rates[name].append(seconds / (time.perf_counter() - start))
        return {name: averages.median(found[1:]) for name, found in rates.items()}

    def _largest_batches(self) -> tuple[int | None, dict[str, float]]:
        """A CPU has no limit to run into, so unless one is given it gets a little room."""
        recipe = building.build(self.recipe, replace(self.options, out=None))
        limit = memory.parse_bytes(self.options.memory_limit) if self.options.memory_limit else None
        runner = Runner(recipe.model, recipe.optimizer, recipe.loss, recipe.split, limit)
        if limit is None and recipe.device.type != "cuda":
            gradients_and_copies = 2 * sum(p.nbytes for p in recipe.model.parameters())
            runner.memory_limit = runner.resident_bytes() + gradients_and_copies + _CPU_ROOM_BYTES
        everything = float(recipe.data.lengths.sum())
        with runner.transaction(0):
            return runner.memory_limit, {
                name: find_max_duration(runner, recipe.data, PassConfig().at(name), everything, 0)
                for name in self.precisions
            }


def _cut_of(run: Any) -> MicroBatcher:
    """The micro-batches that it trained with."""
    store = Store(run)
    state = bundle.read(store.path(store.steps()[-1]), only=()).state
    return MicroBatcher(state["run"]["plan"]["max_duration"])


def _wer(runs: Sequence[Assessment], baseline: Sequence[Assessment]) -> dict[str, Any]:
    """The mean over the seeds, and its difference from the baseline's runs of the same seeds."""
    errors, words = np.array([run.errors for run in runs]), runs[0].words
    gaps, percent = errors - [run.errors for run in baseline], 100 / max(sum(words), 1)
    return {
        "mean": errors.sum(1).mean() * percent,
        "interval": statistics.interval(errors, words),
        "by_seed": (errors.sum(1) * percent).tolist(),
        "difference": gaps.sum(1).mean() * percent,
        "difference_interval": statistics.interval(gaps, words),
    }


def _steps(runs: Sequence[Path]) -> dict[str, int]:
    replayed = 0
    for run in runs:
        events = map(json.loads, (run / EVENTS).read_bytes().splitlines())
        replayed += len({event["step"] for event in events if event["kind"] in _REPLAYS})
    return {"steps": sum(Store(run).steps()[-1] for run in runs), "steps_replayed": replayed}
