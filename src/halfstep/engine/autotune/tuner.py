"""When to measure, and what to keep of it: the precision, fast paths and micro-batch size.

Collective calls are marked as in ``step/transaction.py``.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from halfstep.data.batching.loader import Examples
from halfstep.data.batching.plan import MicroBatcher
from halfstep.engine.autotune import (
    costs,
    cpu_paths,
    fast_path_trial,
    path_rules,
    precision_trial,
    timing,
)
from halfstep.engine.autotune.fast_path_trial import Findings, TrialSetup
from halfstep.engine.autotune.micro_batching import MicroBatchPlanner
from halfstep.engine.autotune.path_agreement import Refusal
from halfstep.engine.events import PendingEvent
from halfstep.engine.run.context import Run
from halfstep.engine.step.micro_batches import MicroBatch, split, split_to_fit
from halfstep.logs.journal import Event
from halfstep.runtime import fast_paths, trees
from halfstep.runtime.cuda import graphs
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import say

_MAX_PATH_TRIALS = 10
_MAX_PRECISION_TRIALS = 10

_HALVINGS_BESIDE_GRAPHS = 2
"""The graphs' pool leaves room for the run's own pass, and the reference in fp32 needs more."""
_LEAST_ROWS_TO_HALVE = 4  # batch statistics need two in each half


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """What was measured before a run's first step, for a copy of that run to take over."""

    decision: precision_trial.Decision | None
    """``None`` if the user has chosen the precision."""
    batcher: MicroBatcher


@dataclass
class Tuner:
    """Holds the trials that are due. Rank 0 measures, and all processes adopt what it finds."""

    run: Run
    has_reported_costs: bool
    steps_left: int = 0
    """The steps that the run has ahead of it, or 0 if that is not known."""
    tuning: Tuning | None = None
    """That of a copy of this run. It spares ``plan_micro_batches`` its trials."""
    _decision: precision_trial.Decision | None = None
    _has_met_obstacle: bool = False
    _path_trial_count: int = 0
    _precision_trial_count: int = 0

    def plan_micro_batches(
        self, examples: Examples, batch_seconds: float, max_duration: float | None
    ) -> MicroBatcher:
        """Size the micro-batches. If the precision is open, try each at its own size."""
        state = self.run.state
        self._ban_crashed_paths()
        if self.tuning and "max_duration" not in state.plan:
            self._decide(self.tuning.decision)
            batcher = self.tuning.batcher
        else:
            batcher = self._tune(examples, batch_seconds, max_duration)
        if max_duration is None and "max_duration" not in state.plan:
            say(f"Micro-batch size: at most {batcher.max_duration:.1f} padded seconds on a device.")
        state.plan |= {"max_duration": batcher.max_duration, "parts": batcher.parts}
        return batcher

    def _tune(
        self, examples: Examples, batch_seconds: float, max_duration: float | None
    ) -> MicroBatcher:
        state = self.run.state
        planner = MicroBatchPlanner(self.run, examples, batch_seconds)
        precisions = [state.precision] if state.precision else self._common_candidates()
        batchers = planner.batchers(precisions, max_duration)
        if state.precision is None:
            measures = self.run.world.is_main and len(batchers) > 1
            rounds = 1 if fast_paths.are_allowed(self.run.runner.device) else timing.MAX_ROUNDS
            step_count = rounds if measures else 0
            steps = {name: planner.load_next_steps(batchers[name], step_count) for name in batchers}
            spares = planner.later_micro_batches(batchers["fp32"])
            self._choose_precision(self._new_setup(), steps, spares)

        return batchers[state.precision or precisions[0]]

    def tuning_for_a_copy(self) -> Tuning | None:
        """Give what ``plan_micro_batches`` has found, if that is all that a copy would measure.

        Which fast paths pay depends on a run's length, and activation checkpointing is not in it.
        """
        state = self.run.state
        if fast_paths.are_allowed(self.run.runner.device) or state.recompute:
            return None
        batcher = MicroBatcher(state.plan["max_duration"], state.plan["parts"])
        return Tuning(decision=self._decision, batcher=batcher)

    def before_step(self, micro_batches: Sequence[MicroBatch]) -> list[Event]:
        """Measure whatever is due on the step's micro-batches. Return the events of a recheck."""
        state = self.run.state
        runner = self.run.runner
        self._ban_crashed_paths()
        if state.pins and state.paths and cpu_paths.are_planned(self.run):
            state.paths = None  # without compiled blocks, the padding would only cost
        recheck_is_due = self._is_recheck_due()
        is_settled = state.precision and self.has_reported_costs and not self._are_paths_due()
        if is_settled and not recheck_is_due:
            return []

        # The other ranks get nothing to measure, but take the same branches, which are COLLECTIVE.
        fitting = split_to_fit(micro_batches, runner.split_rule, state.max_elements)
        sample = fitting if self.run.world.is_main else []
        setup = self._new_setup()
        events = []
        if state.precision is None:
            steps = [sample] if sample else []
            candidates = dict.fromkeys(self._common_candidates(), steps)
            self._choose_precision(setup, candidates, spares=sample[1:])
        elif recheck_is_due:
            events = self.run.log_events(state.step + 1, self._recheck(sample))
        if state.precision and self._are_paths_due() and not self._meets_obstacle():
            self._choose_paths(setup, sample)

        if sample and not self.has_reported_costs:
            self._report_costs(setup, sample)  # on rank 0 alone, so with no collective call
        self.has_reported_costs = True
        return events

    def _ban_crashed_paths(self) -> None:
        """Ban the paths that have crashed a process, also in a state that was saved before that."""
        state = self.run.state
        watch = self.run.runner.crash_watch
        if state.banned_paths == watch.banned_paths:
            return
        for crash in watch.earlier:
            newly_banned = [name for name in crash.paths if name not in state.banned_paths]
            if newly_banned:
                state.banned_paths += newly_banned
                reason = (
                    f'a pass with that on crashed the process ("{crash.error}"). '
                    f"To try again, delete {crash.file}"
                )
                refusal = Refusal(newly_banned, reason, {"crashed": True, "error": crash.error})
                self.run.log_event(state.step, refusal.event())
        state.banned_paths = watch.banned_paths
        state.paths = None  # the others may be of no use without those

    def _new_setup(self) -> TrialSetup:
        runner = self.run.runner
        banned = runner.trainable.sharding.unusable_paths.union(self.run.state.banned_paths)
        return TrialSetup(runner, timing.Stopwatch(runner), self.steps_left, banned)

    def _are_paths_due(self) -> bool:
        if self.run.state.paths is not None or self._has_met_obstacle:
            return False
        return fast_paths.are_allowed(self.run.runner.device) or cpu_paths.are_planned(self.run)

    def _meets_obstacle(self) -> bool:
        """Say if a CPU cannot take its paths now. That is not saved, so a resume asks again."""
        if not cpu_paths.are_planned(self.run):
            return False
        reason = cpu_paths.obstacle(self.run)  # COLLECTIVE
        if reason:
            self._has_met_obstacle = True
            event = fast_path_trial.refusal_event(fast_paths.COMPILED.name, reason)
            self.run.log_event(self.run.state.step, event)
        return self._has_met_obstacle

    def _is_recheck_due(self) -> bool:
        """Return whether it is time to compare what the tuner chose with fp32 again."""
        state = self.run.state
        if state.step == 0 or state.step % precision_trial.RECHECK_EVERY_STEPS:
            return False
        chose_lower_precision = state.asked_precision == "auto" and state.precision != "fp32"
        return chose_lower_precision or bool(state.paths)

    def _common_candidates(self) -> list[str]:
        """List the precisions that every process's hardware has."""
        own = precision_trial.candidates(self.run.runner.device)
        by_rank = self.run.world.all_gather(own)  # COLLECTIVE
        return [name for name in by_rank[0] if all(name in names for names in by_rank)]

    def _choose_precision(
        self,
        setup: TrialSetup,
        steps: Mapping[str, timing.SampleSteps],
        spares: Iterable[MicroBatch],
    ) -> None:
        """Hold the precision trial. If these steps cannot tell, the precision stays open."""
        run = self.run
        decision = None
        needs_no_batch = len(steps) == 1
        if run.world.is_main and (steps["fp32"] or needs_no_batch):
            with run.runner.transaction(run.state.step_seed):
                decision = precision_trial.choose(setup, steps, run.state.pass_config, spares)
            hardware.return_freed_memory()
            self._precision_trial_count += 1
            if decision is None and self._precision_trial_count >= _MAX_PRECISION_TRIALS:
                decision = precision_trial.give_up(run.runner.device)
        self._decide(run.world.all_gather(decision)[0])  # COLLECTIVE

    def _decide(self, decision: precision_trial.Decision | None) -> None:
        if decision:
            self._decision = decision
            self.run.state.precision = decision.precision
            self.run.log_event(self.run.state.step, decision.event)
            self._adopt(decision.paths)

    def _choose_paths(self, setup: TrialSetup, sample: list[MicroBatch]) -> None:
        """Try the fast paths. If this batch cannot tell, a few later ones get their turn."""
        run = self.run
        findings = None
        if sample:
            with run.runner.transaction(run.state.step_seed):
                if cpu_paths.are_planned(run):
                    findings = cpu_paths.check(run, sample)
                else:
                    findings = fast_path_trial.choose(setup, [sample], run.state.pass_config)
        self._path_trial_count += 1
        if findings is None and self._path_trial_count >= _MAX_PATH_TRIALS:
            reason = "no batch so far could be run in fp32 to check them against"
            message = fast_paths.fallback_message("the fast paths", reason)
            event = PendingEvent("speed", message, {"used": False, "reason": reason})
            findings = Findings(accepted=[], events=[event])
        self._adopt(run.world.all_gather(findings)[0])  # COLLECTIVE

    def _adopt(self, findings: Findings | None) -> None:
        if findings:
            self.run.state.paths = sorted(findings.accepted)
            self.run.log_events(self.run.state.step, findings.events)

    def _recheck(self, sample: list[MicroBatch]) -> list[PendingEvent]:
        """If the gradient has drifted, drop the fast paths if they did it, or else go to fp32."""
        runner = self.run.runner
        state = self.run.state
        drift = None
        drift_without_paths = None
        if sample:
            config = state.pass_config
            if graphs.GRAPHS.name in config.paths:
                # A graph replays the eager pass's kernels, so it cannot drift from that by itself.
                config = config.without_path(graphs.GRAPHS.name)
                sample = [self._small_part_of(sample[0])]
            if cpu_paths.are_planned(self.run):
                # Without dropout, it would compile each shape again, into code that no step runs.
                config = config.without_path(fast_paths.COMPILED.name)
            with runner.transaction(state.step_seed):
                drift = precision_trial.recheck(runner, sample, config)
                drift_without_paths = drift
                if drift and state.paths:
                    config = config.without_paths()
                    drift_without_paths = precision_trial.recheck(runner, sample, config)
        by_rank = self.run.world.all_gather((drift, drift_without_paths))  # COLLECTIVE
        drift, drift_without_paths = by_rank[0]

        if drift_without_paths:
            if state.asked_precision != "auto":
                return []  # the user's choice stands
            state.precision = drift_without_paths.precision
            state.paths = None
            graphs.release()
            return [drift_without_paths.event]
        if drift:
            dropped = state.paths or []
            state.paths = []
            graphs.release()
            reason = "the gradient no longer agrees with the reference implementation's"
            message = fast_paths.fallback_message(path_rules.describe(dropped), reason)
            details = {"paths": dropped, "used": False, "reason": reason}
            return [PendingEvent("speed", message, details)]
        return []

    def _small_part_of(self, micro_batch: MicroBatch) -> MicroBatch:
        """Return a part that fits beside the graphs, which running out of memory would drop."""
        for _ in range(_HALVINGS_BESIDE_GRAPHS):
            row_count = trees.row_count(micro_batch.batch) or _LEAST_ROWS_TO_HALVE
            halves = split(micro_batch, self.run.runner.split_rule)
            if halves and row_count >= _LEAST_ROWS_TO_HALVE:
                micro_batch = halves[0]
        return micro_batch

    def _report_costs(self, setup: TrialSetup, sample: list[MicroBatch]) -> None:
        """Say what the settings that the user insisted on cost here."""
        runner = self.run.runner
        state = self.run.state
        # Compiling again would take longer than the answers are worth.
        config = state.pass_config.without_path(fast_paths.COMPILED.name)
        events: list[PendingEvent | None] = []
        with runner.transaction(state.step_seed):
            if state.asked_precision not in ("auto", "fp32"):
                events.append(costs.of_precision(runner, setup.stopwatch, sample, config))
            if runner.deterministic:
                events.append(costs.of_determinism(runner, setup.stopwatch, sample, config))
        self.run.log_events(state.step, [event for event in events if event])
