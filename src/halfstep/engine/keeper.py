"""A run folder on behalf of a ``Stepper``: its lock, and its state in checkpoints."""

from pathlib import Path
from typing import Any

import torch

from halfstep.checkpoint import bundle, codec, weights
from halfstep.checkpoint.bundle import Bundle
from halfstep.checkpoint.store import KEEP_LAST, Store
from halfstep.engine.runner import Runner
from halfstep.engine.state import State
from halfstep.engine.update import Scheduler
from halfstep.report.journal import EVENTS, METRICS, Event, Journal
from halfstep.runtime.errors import TrainingError, UsageError
from halfstep.runtime.files import FolderLock
from halfstep.runtime.world import World

# How an optimizer computes depends on the device, so these stay as the live optimizer has them.
_DEVICE_OPTIONS = ("fused", "foreach", "capturable")


class Keeper:
    """Rank 0 writes. Every rank reads, so the folder must be one that all hosts share."""

    def __init__(
        self, folder: Path, runner: Runner, scheduler: Scheduler, journal: Journal, world: World
    ) -> None:
        self.folder, self.store = folder, Store(folder)
        self._runner, self._journal, self._world = runner, journal, world
        self._scheduler = None if callable(scheduler) else scheduler
        self._lock = FolderLock(folder) if world.is_first else None
        self._saving = 0
        self.saved_step: int | None = None

    def resume(self) -> tuple[State, dict[str, int], dict[int, str]] | None:
        """Load the newest sound checkpoint; give its state, its logs' sizes, and any damage."""
        with self._world.first_goes_first():
            if self._world.is_first:
                bundle.recover(self.store.folder)
            found, damaged = self.store.newest()
        if len(set(self._world.gather(found and found.state["run"]["step"]))) > 1:
            raise UsageError(
                f"The hosts see different things in {self.folder}. Use a shared folder."
            )
        return found and (self._load(found), found.state["logs"], damaged)

    def tidy(self, step: int, log_sizes: dict[str, int], damaged: dict[int, str]) -> None:
        """Bring the folder in line with the loaded state, once nothing can refuse the resume."""
        self._journal.cut_back(log_sizes or {METRICS: 0, EVENTS: 0})
        for bad, cause in damaged.items():
            if self._world.is_first:
                self.store.set_aside(bad)
            message = (
                f"Checkpoint {self.store.path(bad).name} is damaged ({cause}), so the run falls "
                f"back to step {step}; it was moved to {self.folder / 'damaged'}."
            )
            self._journal.event(Event(step, "checkpoint", message))

    def roll_back(self, step: int) -> State:
        """Load that checkpoint and forget the later ones. Their events stay, as the reason why."""
        self.finish()
        self._world.barrier()
        try:
            found = bundle.read(self.store.path(step))
        except bundle.Damaged as damage:
            raise TrainingError(f"Cannot roll back to {self.store.path(step)}: {damage}.") from None
        self._journal.cut_back({METRICS: found.state["logs"][METRICS]})
        for later in self.store.steps() if self._world.is_first else ():
            if later > step:
                bundle.remove(self.store.path(later))
        state = self._load(found)
        self._world.barrier()
        return state

    def _load(self, found: Bundle) -> State:
        model, optimizer = self._runner.model, self._runner.optimizer
        saved = codec.decode(found.state["training"], found.tensors["optimizer"])
        groups = saved["optimizer"]["param_groups"]
        problem = weights.mismatch(model, found.tensors["model"])
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in optimizer.param_groups]:
            problem = problem or "the optimizer's parameter groups have other sizes"
        for what, live in (("optimizer", optimizer), ("scheduler", self._scheduler)):
            if (before := found.state["classes"][what]) != (now := type(live).__name__):
                problem = problem or f"the {what} was {before} and is {now}"
        if problem:
            raise UsageError(
                f"The model has changed since {self.folder} was saved: {problem}. "
                "Put it back as it was, or use a new run folder."
            )
        model.load_state_dict(found.tensors["model"] | saved["extra_state"])
        with torch.no_grad():
            for parameter, value in zip(
                self._runner.parameters_outside_model(), saved["parameters"], strict=True
            ):
                parameter.copy_(value)
        for group, live in zip(groups, optimizer.param_groups, strict=True):
            group.update({key: live[key] for key in _DEVICE_OPTIONS if key in live})
        optimizer.load_state_dict(saved["optimizer"])
        if self._scheduler:
            self._scheduler.load_state_dict(saved["scheduler"])
        state = State.from_json(codec.decode(found.state["run"], {}))
        self.saved_step = state.step
        return state

    def save(self, state: State) -> None:
        """Copy the state, which is all that training waits for, and write it in the background."""
        self.finish()
        if not state.losses.streak and state.step not in state.calm_saves:
            state.calm_saves = [*state.calm_saves[-1:], state.step]
        self.saved_step = self._saving = state.step
        if not self._world.is_first:
            return
        model, optimizer = self._runner.model, self._runner.optimizer
        training = {
            "optimizer": optimizer.state_dict(),
            "scheduler": self._scheduler and _without_code(self._scheduler.state_dict()),
            "parameters": self._runner.parameters_outside_model(),
            "extra_state": weights.extra_state(model),
        }
        tensors: codec.Tensors = {}
        try:
            encoded = {key: codec.encode(value, tensors, key) for key, value in training.items()}
        except TypeError as error:
            raise UsageError(f"Cannot save a checkpoint: {error}.") from None
        content = {
            "run": codec.encode(state.to_json(), {}, "run"),
            "training": encoded,
            "logs": self._journal.sizes(),
            "classes": {
                "optimizer": type(optimizer).__name__,
                "scheduler": type(self._scheduler).__name__,
            },
        }
        best = sorted(state.scores, key=lambda score: score[::-1])[:1]
        keep = {step for step, _ in (*best, *state.scores[-KEEP_LAST:])} | set(state.calm_saves)
        snapshot = Bundle(content, {"model": weights.of(model), "optimizer": tensors})
        self.store.save(state.step, snapshot, keep, first=self._journal.sync)

    def finish(self, wait: bool = True, required: bool = False) -> None:
        """Take the outcome of the save in progress. Training outlives a failed one."""
        try:
            self.store.finish(wait)
        except OSError as error:
            self.saved_step = None
            cause = f"The checkpoint could not be saved ({error.strerror or error})"
            if required:
                raise TrainingError(
                    f"{cause}. Earlier ones in {self.store.folder} are intact: make room, and run "
                    "the same command again."
                ) from None
            message = f"{cause}; earlier ones are intact, and training goes on."
            self._journal.event(Event(self._saving, "checkpoint", message))

    def close(self) -> None:
        self.finish()
        if self._lock:
            self._lock.release()


def _without_code(value: Any) -> Any:
    """A scheduler's state without the functions that its constructor sets up again."""
    if type(value) is dict:
        return {key: _without_code(part) for key, part in value.items() if not callable(part)}
    return list(map(_without_code, value)) if type(value) is list else value
