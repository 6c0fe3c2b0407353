"""Making the code between two calls of ``over`` count exactly once, wherever a run was stopped.

    for epoch in range(20):  # or range(stepper.epoch, 20)
        for batch in stepper.over(loader, epochs=epoch + 1): ...
        plateau.step(validate(model))

A resumed program may repeat calls that have nothing left to do, with the code after them. So when
it comes to the call in which the checkpoint was saved, the kept objects and the learning rates are
put back as they were then. Or it starts at ``stepper.epoch``, and would miss the code after a call
that had just ended. So an epoch whose code has yet to run is not counted until it has.
"""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from halfstep.checkpoint import codec, objects
from halfstep.engine.run.context import Run
from halfstep.engine.run.state import State
from halfstep.runtime.system.console import say, warn

_LEARNING_RATES = "<learning rates>"


@dataclass(frozen=True)
class Call:
    """The limits of one call of ``over``. Its fields are saved by name."""

    epochs: int | None
    steps: int | None

    def is_done(self, state: State) -> bool:
        """Return whether the run has reached either limit."""
        return state.has_reached(epochs=self.epochs, steps=self.steps)


class _Copy:
    """A state on the host, to compare with and to go back to."""

    def __init__(self, state: Any) -> None:
        self._tensors: codec.Tensors = {}
        self._json = codec.encode(state, self._tensors, "state")

    @property
    def state(self) -> Any:
        return codec.decode(self._json, self._tensors)

    def equals(self, other: "_Copy") -> bool:
        if self._json != other._json:
            return False
        return all(_has_same_bits(one, other._tensors[key]) for key, one in self._tensors.items())


def _has_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    as_bytes = [tensor.reshape(-1).view(torch.uint8) for tensor in (first, second)]
    return torch.equal(*as_bytes)


class BetweenCalls:
    """Follows the calls of ``over``, and what the program changes between them."""

    def __init__(self, run: Run, record: dict[str, Any]) -> None:
        """Take over a result of ``record``, whose checkpoint has just been loaded."""
        self._run = run
        self._call = Call(**record["call"]) if record else None
        self._is_one_of_many = record.get("is_one_of_many", False)
        self._stepped_between: list[str] = record.get("stepped_between", [])
        self._loaded_at_end: dict[str, Any] = record.get("at_end", {})
        self._loaded = self._copy_all() if record else None
        self._at_start: dict[str, _Copy] = {}
        self._at_end: dict[str, _Copy] = {}
        self._at_save: dict[str, _Copy] = {}
        self._step_at_start = self._run.state.step
        self.is_repeating = False
        """Whether the program is going through calls from before the checkpoint."""

    def record(self) -> dict[str, Any]:
        """Return what a checkpoint must hold."""
        if self._call is None:
            return {}
        changed = self.changed_since_the_end()
        return {
            "call": asdict(self._call),
            "is_one_of_many": self._is_one_of_many,
            "stepped_between": self._stepped_between,
            "at_end": self._loaded_at_end | {name: self._at_end[name].state for name in changed},
        }

    @property
    def holds_back_an_epoch(self) -> bool:
        """Whether the last epoch's own code has yet to run, in a program that has just resumed."""
        if not self._has_code_to_run() or self._call is None:
            return False
        return self._is_one_of_many and self._call.epochs == self._run.state.epoch

    def begin(self, call: Call) -> None:
        """Take note of a call, and undo what a resumed program has done for the second time."""
        state = self._run.state
        if self._loaded is not None and not self._catch_up(call, self._loaded):
            return
        changed = self.changed_since_the_end()
        self._stepped_between = sorted({*self._stepped_between, *changed})
        is_another_call = self._call not in (None, call) and self._loaded is None
        self._is_one_of_many |= is_another_call or call.epochs == state.epoch + 1
        self._call = call
        self._step_at_start = state.step
        self._at_start = self._copy_all()
        self._at_end = {}
        self.stop_catching_up()

    def end(self) -> None:
        """Take note that the call has reached its limit."""
        if self.is_repeating:
            return
        self._at_end = self._copy_all()
        if self._run.state.step > self._step_at_start:
            changed = _differing(self._at_start, self._at_end)
            idle = self._at_start.keys() - changed - {_LEARNING_RATES}
            self._stepped_between = sorted({*self._stepped_between, *idle})
        self._at_start = {}

    def stop_catching_up(self) -> None:
        """Take the program to be where the checkpoint was, as it is once it trains."""
        self._loaded = None
        self._loaded_at_end = {}
        self.is_repeating = False

    def changed_since_the_end(self) -> set[str]:
        """Name what the program has changed since the last call ended."""
        return _differing(self._at_end, self._copy_all()) if self._at_end else set()

    def note_save(self) -> None:
        """Take note that the program has saved, perhaps before it has finished with this step."""
        self._at_save = self._copy_all()

    def is_save_outdated(self) -> bool:
        """Return, once, whether the program has changed anything since. All must call it."""
        if not self._at_save:
            return False
        changed = _differing(self._at_save, self._copy_all())
        self._at_save = {}
        [votes] = self._run.world.all_reduce_sum([len(changed)])  # COLLECTIVE after a save.
        return bool(votes)

    def after_rollback(self) -> None:
        """Say so if a rollback has undone code between calls, which will not run again."""
        self._at_end = {}
        self._at_save = {}
        if self._stepped_between and self._run.state.step < self._step_at_start:
            warn(
                "The rollback went back before this call of over(), so what the program did "
                f"between calls to {_named(self._stepped_between)} is undone, and not repeated.",
                "not_kept",
            )

    def _catch_up(self, call: Call, loaded: dict[str, _Copy]) -> bool:
        """Return whether a resumed program has come to where the checkpoint was."""
        if call != self._call and call.is_done(self._run.state):
            self.is_repeating = True
            return False
        if self.is_repeating or (call == self._call and self._is_one_of_many):
            repeated = _differing(loaded, self._copy_all())
            for name in repeated:
                self._load(name, loaded[name].state)
            if repeated:
                say(f"Put {_named(repeated)} back as saved: the program has repeated earlier code.")
        if call == self._call:
            for name, state in self._loaded_at_end.items():
                may_have_changed = name == _LEARNING_RATES and self._run.requested.accept_changes
                if name in loaded and not may_have_changed:
                    self._load(name, state)
        elif self._has_code_to_run():
            warn(
                "The run was saved as a call of over() ended, and this program does not repeat "
                f"that call. If code after it changes {_named(self._stepped_between)}, that has "
                "been missed once.",
                "not_kept",
            )
        return True

    def _has_code_to_run(self) -> bool:
        if self._loaded is None or self._call is None or self._loaded_at_end:
            return False
        return bool(self._stepped_between) and self._call.is_done(self._run.state)

    def _copy_all(self) -> dict[str, _Copy]:
        groups = self._run.runner.trainable.optimizer.param_groups
        kept = self._run.kept.objects
        copies = {name: _Copy(objects.state_of(one)) for name, one in kept.items()}
        return copies | {_LEARNING_RATES: _Copy([group.get("lr") for group in groups])}

    def _load(self, name: str, state: Any) -> None:
        if name != _LEARNING_RATES:
            self._run.kept.load_one(name, state)
            return
        groups = self._run.runner.trainable.optimizer.param_groups
        for group, lr in zip(groups, state, strict=False):
            if isinstance(group.get("lr"), torch.Tensor):
                group["lr"].fill_(lr)
            elif lr is not None:
                group["lr"] = lr


def _differing(before: dict[str, _Copy], after: dict[str, _Copy]) -> set[str]:
    return {name for name, copy in before.items() if not copy.equals(after[name])}


def _named(names: set[str] | list[str]) -> str:
    shown = (
        "the learning rate" if name == _LEARNING_RATES else f"keep['{name}']"
        for name in sorted(names)
    )
    return ", ".join(shown)
