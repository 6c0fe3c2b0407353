"""What the program asks of a run, which overrules what a saved state says."""

from dataclasses import dataclass

import torch

from halfstep.engine.run.changes import Change
from halfstep.engine.run.state import State
from halfstep.runtime.distributed import World
from halfstep.runtime.system import hardware


@dataclass(frozen=True, kw_only=True)
class Requested:
    """The settings of a new run. They are also applied to each saved state that it loads."""

    seed: int
    seed_is_given: bool
    """If not, a saved run keeps its own."""
    precision: str
    device: str
    """As ``name_devices`` gives it."""
    memory_limit: int | None
    recompute: bool = False
    """Whether activation checkpointing is on from the start."""
    accept_changes: bool

    def new_state(self) -> State:
        """Return the state of a run that has yet to begin."""
        return State(
            seed=self.seed,
            precision=None if self.precision == "auto" else self.precision,
            asked_precision=self.precision,
            device=self.device,
            memory_limit=self.memory_limit,
            recompute=self.recompute,
        )

    def apply_to(self, saved: State) -> list[Change]:
        """Change a saved state to match, and list the changes that need the user's consent."""
        device_before = saved.device
        precision_before = saved.precision
        if saved.device != self.device:  # what was measured there says nothing about here
            saved.device = self.device
            _forget_what_fits(saved)
            if saved.asked_precision == "auto":
                saved.precision = None
        if saved.memory_limit != self.memory_limit:
            saved.memory_limit = self.memory_limit
            _forget_what_fits(saved)
        if self.recompute:
            saved.recompute = True

        changes = self._apply_precision(saved)
        if self.seed_is_given and saved.seed != self.seed:
            changes.append(Change.of("the seed", saved=saved.seed, requested=self.seed))
            saved.seed = self.seed
        if saved.device != device_before or saved.precision != precision_before:
            saved.paths = None  # they were tried with those
        return changes

    def _apply_precision(self, saved: State) -> list[Change]:
        """Set the precision. It is no change if the run asked for it before, or ended up in it."""
        replaced = None
        if self.precision == "auto":
            if saved.asked_precision != "auto":
                replaced = saved.asked_precision
                saved.precision = None
        elif self.precision not in (saved.precision, saved.asked_precision):
            replaced = saved.precision
            saved.precision = self.precision
        saved.asked_precision = self.precision
        if replaced is None:
            return []
        return [Change.of("the precision", saved=replaced, requested=self.precision)]


def name_devices(world: World, device: torch.device) -> str:
    """Name the kinds of device that the job trains on. All processes must call it."""
    names = world.all_gather(hardware.device_name(device))  # COLLECTIVE
    return ", ".join(sorted(set(names)))


def _forget_what_fits(state: State) -> None:
    state.max_elements = None
    state.plan.pop("max_duration", None)
