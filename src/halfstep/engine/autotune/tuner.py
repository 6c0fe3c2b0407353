"""When to measure, and what to keep of it: the precision, fast paths and micro-batch size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from halfstep.data.batching.plan import MicroBatcher
from halfstep.engine.autotune import fast_path_trial, precision_trial
from halfstep.engine.run.batch_source import Feed
from halfstep.engine.run.context import Run
from halfstep.engine.step import micro_batches as cutting
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.logs.journal import Event
from halfstep.runtime import fast_paths
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import say

_MOST_PATH_TRIALS = 10


@dataclass
class Tuner:
    """Rank 0's measurements count for all processes."""

    run: Run
    costs_told: bool
    steps_left: int = 0
    """As far as is known."""
    path_trials: int = 0

    def _candidates(self) -> list[str]:
        everyone = self.run.world.gather(precision_trial.candidates(self.run.runner.device))
        return [name for name in everyone[0] if all(name in theirs for theirs in everyone)]

    def plan_cut(self, feed: Feed, max_duration: float | None) -> MicroBatcher:
        """Size the micro-batches, and hold the trial with each precision at its own size."""
        state = self.run.state
        precisions = [state.precision] if state.precision else self._candidates()
        cuts = feed.size(precisions, max_duration)
        if state.precision is None:
            count = precision_trial.TURNS * (self.run.world.is_first and len(cuts) > 1)
            self._choose({name: feed.first_steps(cut, count) for name, cut in cuts.items()})
        cut = cuts[state.precision or precisions[0]]
        if max_duration is None and "max_duration" not in state.plan:
            say(f"At most {cut.max_duration:.1f} padded seconds go to a device at once.")
        state.plan |= {"max_duration": cut.max_duration, "parts": cut.parts}
        return cut

    def before_step(self, whole: Sequence[MicroBatch]) -> list[Event]:
        state, runner = self.run.state, self.run.runner
        recheck = state.asked_precision == "auto" and state.precision != "fp32"
        recheck |= bool(state.paths)
        recheck &= state.step > 0 and state.step % precision_trial.RECHECK_EVERY_STEPS == 0
        paths_due = state.paths is None and fast_paths.are_tried(runner.device)
        if state.precision and self.costs_told and not recheck and not paths_due:
            return []
        pieces = cutting.within(whole, runner.split_rule, state.max_elements)
        pieces = pieces if self.run.world.is_first else []
        events = []
        if state.precision is None:
            self._choose(dict.fromkeys(self._candidates(), [pieces] if pieces else []))
        elif recheck:
            events = self._recheck(pieces)
        if paths_due and state.precision:
            self._choose_paths(pieces)
        if pieces and not self.costs_told:
            self._tell_costs(pieces)
        self.costs_told = True
        return events

    def _choose(self, cuts: Mapping[str, precision_trial.Steps]) -> None:
        run, decision = self.run, None
        if run.world.is_first and (cuts["fp32"] or len(cuts) == 1):
            with run.runner.transaction(run.state.step_seed):
                choices, first = run.state.choices, [step[0] for step in cuts["fp32"][:1]]
                fast = fast_path_trial.runnable(run.runner, first, choices, [*cuts])
                decision = precision_trial.choose(run.runner, cuts, choices.taking(*fast))
            hardware.return_freed_memory()
        if decision := run.world.gather(decision)[0]:
            run.state.precision = decision.precision
            run.tell(run.state.step, "trial", decision.message, decision.details)

    def _choose_paths(self, pieces: list[MicroBatch]) -> None:
        run, found = self.run, None
        if pieces:
            with run.runner.transaction(run.state.step_seed):
                found = fast_path_trial.choose(
                    run.runner, pieces, run.state.choices, self.steps_left
                )
        self.path_trials += 1
        if found is None and self.path_trials >= _MOST_PATH_TRIALS:
            reason = "no batch so far could be run in fp32 to check them against"
            found = fast_path_trial.Findings([], [fast_paths.refusal("the fast paths", reason)])
        if found := run.world.gather(found)[0]:
            run.state.paths = sorted(found.taken)
            for message in found.messages:
                run.tell(run.state.step, "speed", message)

    def _recheck(self, pieces: list[MicroBatch]) -> list[Event]:
        """If the gradient has drifted only with the fast paths, it is they that go."""
        run, state, drift, in_plain = self.run, self.run.state, None, None
        if pieces:
            with run.runner.transaction(state.step_seed):
                drift = in_plain = precision_trial.recheck(run.runner, pieces, state.choices)
                if drift and state.paths:
                    in_plain = precision_trial.recheck(run.runner, pieces, state.choices.taking())
        drift, in_plain = run.world.gather((drift, in_plain))[0]
        if in_plain and state.asked_precision == "auto":
            state.precision, state.paths = in_plain.precision, None
            return [run.tell(state.step + 1, "precision", in_plain.message)]
        if in_plain or not drift:
            return []
        names, state.paths = " and ".join(state.paths or ()), []
        message = fast_paths.refusal(names, "the gradient no longer agrees with the plain path's")
        return [run.tell(state.step + 1, "speed", message)]

    def _tell_costs(self, pieces: list[MicroBatch]) -> None:
        """Say what the things that the user insisted on cost here."""
        state, runner = self.run.state, self.run.runner
        costs: list[str | None] = []
        # Compiling again would take longer than the answers are worth.
        choices = state.choices.taking(*state.choices.paths - {fast_paths.COMPILED.name})
        with runner.transaction(state.step_seed):
            if state.asked_precision not in ("auto", "fp32"):
                costs.append(precision_trial.slowdown(runner, pieces, choices))
            if runner.deterministic:
                costs.append(precision_trial.determinism_cost(runner, pieces, choices))
        for cost in filter(None, costs):
            self.run.tell(state.step, "speed", cost)
