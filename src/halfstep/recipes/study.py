"""The precision study: scoring and timing runs that differ only in precision and seed."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from halfstep.checkpoint import bundle
from halfstep.checkpoint.store import KEEP_LAST, CheckpointStore
from halfstep.data.batching.plan import EpochPlan, Indices, MicroBatcher
from halfstep.data.corpus.records import Corpus
from halfstep.decoding import statistics
from halfstep.engine.autotune.batch_size import find_max_duration
from halfstep.engine.options import Precision, RunOptions
from halfstep.engine.recipe import Recipe
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runners import make_runners
from halfstep.engine.stepper import Stepper
from halfstep.logs.journal import EVENTS
from halfstep.recipes import building, registry
from halfstep.recipes.common import language_models, normalising
from halfstep.recipes.common.assessment import Assessment, assess
from halfstep.recipes.common.ctc import CtcRecogniser, PhoneRecogniser
from halfstep.recipes.common.options import SearchOptions
from halfstep.recipes.store import saved
from halfstep.runtime.system import hardware, memory
from halfstep.runtime.system.console import say

_REPLAY_EVENTS = {"overflow", "precision", "memory", "data", "divergence"}
_CPU_ACTIVATION_BYTES = 256_000_000
_TIMED_ROUNDS = 4
_STEPS_PER_ROUND = 8
_TIMING_LR_FACTOR = 1e-3

StageAssessments = Mapping[str, Assessment]
"""A run's results by stage: ``last``, ``averaged`` and, for a CTC model, ``rescored``."""


class _Stage(NamedTuple):
    """One way to score a run."""

    model: Path
    search: SearchOptions


@dataclass(frozen=True)
class Study:
    """A recogniser's runs in several precisions, each with the same seeds."""

    recipe: str
    options: RunOptions
    """``out`` is the study's folder, and ``seed`` the first seed."""
    precisions: Sequence[Precision]
    """The first is the baseline, which the others are compared with."""
    seeds: int
    search: SearchOptions

    @property
    def folder(self) -> Path:
        """The folder with the runs and the results."""
        assert self.options.out is not None
        return self.options.out

    def runs(self) -> list[RunOptions]:
        """Give the options of every run, in the order in which they are trained."""
        return [
            replace(self.options, precision=precision, seed=seed, out=self._run(precision, seed))
            for seed in self._seeds()
            for precision in self.precisions
        ]

    def results(self, test: Corpus) -> dict[str, Any]:
        """Score and time the finished runs, and give the content of ``study.json``."""
        assessments = {
            precision: [self._assess(run, test) for run in self._runs_in(precision)]
            for precision in self.precisions
        }
        speeds = self._measure_speeds()
        memory_limit, largest_batches = self._find_largest_batches()

        baseline = assessments[self.precisions[0]]
        rows = []
        for precision in self.precisions:
            runs = self._runs_in(precision)
            row = {
                "precision": precision,
                "wer": _wer_by_stage(assessments[precision], baseline),
                "audio_seconds_a_second": speeds[precision],
                "largest_batch_seconds": largest_batches[precision],
                "steps": sum(CheckpointStore(run).steps()[-1] for run in runs),
                "steps_replayed": sum(_count_replayed_steps(run) for run in runs),
            }
            rows.append(row)
        return {
            "recipe": self.recipe,
            "seeds": self.seeds,
            "hardware": hardware.describe(hardware.pick_device(self.options.device)),
            "memory_limit": memory_limit,
            "precisions": rows,
        }

    def _seeds(self) -> range:
        first = self.options.seed or 0
        return range(first, first + self.seeds)

    def _run(self, precision: str, seed: int) -> Path:
        return self.folder / f"{precision}-seed-{seed}"

    def _runs_in(self, precision: str) -> list[Path]:
        return [self._run(precision, seed) for seed in self._seeds()]

    def _assess(self, run: Path, test: Corpus) -> StageAssessments:
        stages = self._stages(run)
        say(f"Scoring {run}.")
        options = RunOptions(
            device=self.options.device,
            precision="fp32",  # for all runs alike, since it is their training that is compared
            cache_size=self.options.cache_size,
            allow_commands=self.options.allow_commands,
            encoding=self.options.encoding,
            columns=self.options.columns,
        )
        return {
            name: assess(stage.model, options, test, stage.search, self.recipe)
            for name, stage in stages.items()
        }

    def _stages(self, run: Path) -> dict[str, _Stage]:
        """Give the ways to score a run, and write the average and language models they need."""
        store = CheckpointStore(run)
        steps = store.steps()
        averaged = self.folder / "averaged" / f"{run.name}-step-{steps[-1]}"
        if not averaged.exists():
            saved.average(run, min(KEEP_LAST, len(steps)), averaged)

        first_pass = replace(self.search, rescore_lm=None)
        stages = {
            "last": _Stage(store.path(steps[-1]), first_pass),
            "averaged": _Stage(averaged, first_pass),
        }
        spec = registry.spec(self.recipe)
        if spec.offers(CtcRecogniser):
            # A model of phones has a trigram in its run folder.
            trigram = None if spec.offers(PhoneRecogniser) else self._language_model(order=3)
            rescoring = replace(
                self.search,
                lm=self.search.lm or trigram,
                rescore_lm=self.search.rescore_lm or self._language_model(order=4),
            )
            stages["rescored"] = _Stage(averaged, rescoring)
        return stages

    def _language_model(self, order: int) -> Path:
        """Give a language model of the training text, and write it if it is not there yet."""
        path = self.folder / f"{order}-gram.arpa"
        if not path.exists():
            text_options = normalising.text_flags(self.options)
            language_models.write(
                self.options.data,
                order,
                path,
                skip_held_out=not self.options.valid,
                encoding=self.options.encoding,
                columns=self.options.columns,
                language=text_options.text_language,
                normalise=not text_options.no_normalise,
            )
        return path

    def _build_untrained(self) -> Recipe:
        return building.build(self.recipe, replace(self.options, out=None))

    def _measure_speeds(self) -> dict[str, float]:
        """Give the seconds of audio that each precision trains on in a second, on one device.

        The precisions take turns here, since a machine's speed drifts over hours of runs. Each
        round has new batches, as training has, and the first round only warms up.
        """
        recipe = self._build_untrained()
        steppers = {}
        micro_batchers = {}
        for precision in self.precisions:
            steppers[precision] = Stepper(
                recipe.model,
                recipe.optimizer,
                recipe.loss,
                precision=precision,
                scheduler=lambda step: _TIMING_LR_FACTOR,
                clip_norm=recipe.clip_norm,
                split=recipe.split,
                activation_checkpointing=self.options.activation_checkpointing,
                deterministic=self.options.deterministic,
            )
            micro_batchers[precision] = _micro_batcher_of(self._runs_in(precision)[0])

        batch_seconds = self.options.batch_seconds or recipe.batch_seconds
        plan = EpochPlan(recipe.data.lengths, batch_seconds, seed=0, epoch=0)
        speeds: dict[str, list[float]] = {precision: [] for precision in self.precisions}
        for round_number in range(1 + _TIMED_ROUNDS):
            first_step = round_number * _STEPS_PER_ROUND
            steps = range(first_step, first_step + _STEPS_PER_ROUND)
            batches = [plan[step % len(plan)] for step in steps]
            for precision, stepper in steppers.items():
                speed = _time_steps(recipe, stepper, micro_batchers[precision], batches)
                speeds[precision].append(speed)
        return {precision: median(by_round[1:]) for precision, by_round in speeds.items()}

    def _find_largest_batches(self) -> tuple[int | None, dict[str, float]]:
        """Give the memory limit, and the seconds of each precision's largest micro-batch in it."""
        recipe = self._build_untrained()
        limit = None
        if self.options.memory_limit:
            limit = memory.parse_bytes(self.options.memory_limit)
        runner = make_runners(
            recipe.model, recipe.optimizer, recipe.loss, recipe.split, limit
        ).joint
        if limit is None and recipe.device.type != "cuda":
            # A CPU has no limit to run into, so it gets a little room for activations.
            gradients_and_copies = 2 * sum(p.nbytes for p in recipe.model.parameters())
            runner.memory_limit = (
                runner.trainable.resident_bytes() + gradients_and_copies + _CPU_ACTIVATION_BYTES
            )

        corpus_seconds = float(recipe.data.lengths.sum())
        largest: dict[str, float] = {}
        with runner.transaction(0):
            for precision in self.precisions:
                config = PassConfig().with_precision(precision)
                largest[precision] = find_max_duration(
                    runner, recipe.data, config, corpus_seconds, 0
                )
        return runner.memory_limit, largest


def _micro_batcher_of(run: Path) -> MicroBatcher:
    """Give what divides a batch into the micro-batches that a run trained with."""
    store = CheckpointStore(run)
    state = bundle.read(store.path(store.steps()[-1]), only=()).state
    return MicroBatcher(state["run"]["plan"]["max_duration"])


def _time_steps(
    recipe: Recipe, stepper: Stepper, micro_batcher: MicroBatcher, batches: Sequence[Indices]
) -> float:
    """Take a step on each batch, and give the seconds of audio a second, not counting loading."""
    lengths = recipe.data.lengths
    steps = [recipe.data.load(micro_batcher(batch, lengths), seed=0, epoch=0) for batch in batches]
    start = time.perf_counter()
    audio_seconds = sum(stepper.step(*micro_batches).audio_seconds for micro_batches in steps)
    hardware.synchronize(recipe.device)
    elapsed = time.perf_counter() - start
    if not audio_seconds:  # a user's batches need not say how long they are
        audio_seconds = sum(float(lengths[batch].sum()) for batch in batches)
    return audio_seconds / elapsed


def _wer_by_stage(
    runs: Sequence[StageAssessments], baseline: Sequence[StageAssessments]
) -> dict[str, dict[str, Any]]:
    return {
        stage: _compare_wer([run[stage] for run in runs], [run[stage] for run in baseline])
        for stage in runs[0]
    }


def _compare_wer(runs: Sequence[Assessment], baseline: Sequence[Assessment]) -> dict[str, Any]:
    """Give the mean WER over the seeds, and its difference from the baseline's with those seeds."""
    errors = np.array([run.errors for run in runs])  # (seeds, utterances)
    differences = errors - np.array([run.errors for run in baseline])
    word_counts = runs[0].word_counts
    percent_per_error = 100 / max(sum(word_counts), 1)
    low, high = statistics.interval(errors, word_counts)
    return {
        "mean": errors.sum(axis=1).mean() * percent_per_error,
        "interval": [max(low, 0.0), high],
        "by_seed": (errors.sum(axis=1) * percent_per_error).tolist(),
        "difference": differences.sum(axis=1).mean() * percent_per_error,
        "difference_interval": statistics.interval(differences, word_counts),
    }


def _count_replayed_steps(run: Path) -> int:
    events = [json.loads(line) for line in (run / EVENTS).read_bytes().splitlines()]
    return len({event["step"] for event in events if event["kind"] in _REPLAY_EVENTS})
