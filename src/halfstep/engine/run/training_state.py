"""All of training's state in a checkpoint, but the model's tensors and the run's ``State``."""

from collections.abc import Iterator, Mapping
from typing import Any

from halfstep.checkpoint import codec, weights
from halfstep.engine.run import saved_attributes
from halfstep.engine.run.changes import Change
from halfstep.engine.run.optimizer_state import OptimizerState
from halfstep.engine.step.forward_state import ForwardState
from halfstep.engine.step.optimizers import SOLE_NAME, by_name
from halfstep.engine.step.trainable import Trainable
from halfstep.runtime.errors import UsageError

_NAMED = "objectives"
"""The key for named optimizers. A lone one's entries stand at the top."""


class TrainingState:
    """Encodes and loads each optimizer with its scheduler, and the model's extra state."""

    def __init__(self, trainable: Trainable, scheduler: Any) -> None:
        """``scheduler`` is as for ``Stepper``: one, or several by name."""
        self._trainable = trainable
        self._forward_state = ForwardState.of(trainable.model)
        self._optimizers = {}
        for name, optimizer in by_name(trainable.optimizer).items():
            own = scheduler.get(name) if isinstance(scheduler, Mapping) else scheduler
            with_state = None if callable(own) else own  # a function of the step number has none
            self._optimizers[name] = OptimizerState(name, trainable.model, optimizer, with_state)

    def encode(self, tensors: codec.Tensors) -> dict[str, Any]:
        """Return the state as JSON, and add its tensors to ``tensors``."""
        parts: dict[str, Any] = {"extra_state": weights.extra_state(self._trainable.model)}
        attributes = saved_attributes.collect(self._forward_state)
        if attributes:
            parts["forward_state"] = attributes
        states = {name: optimizer.state() for name, optimizer in self._optimizers.items()}
        parts |= states.get(SOLE_NAME, {_NAMED: states})
        try:
            return {name: codec.encode(part, tensors, name) for name, part in parts.items()}
        except TypeError as error:
            raise UsageError(f"Cannot save a checkpoint: {error}.") from None

    def mismatch(self, saved: dict[str, Any]) -> str | None:
        """Describe a difference from the saved state that cannot be accepted, if there is one."""
        saved_names = list(saved.get(_NAMED, [SOLE_NAME]))
        names = list(self._optimizers)
        if saved_names != names:
            return f"it was trained with {_list(saved_names)}, not {_list(names)}"
        mismatches = (optimizer.mismatch(part) for optimizer, part in self._paired_with(saved))
        return next(filter(None, mismatches), None)

    def first_change(self, saved: dict[str, Any]) -> Change | None:
        """Return the first setting that differs from the saved one."""
        changes = (optimizer.first_change(part) for optimizer, part in self._paired_with(saved))
        return next(filter(None, changes), None)

    def load(self, saved: dict[str, Any], step: int) -> None:
        """Load the saved state. If settings have changed, the new ones hold from here on."""
        for optimizer, part in self._paired_with(saved):
            optimizer.load(part, step)
        attributes = saved.get("forward_state", [])
        saved_attributes.load(self._forward_state, attributes, self._trainable.device)

    def _paired_with(self, saved: dict[str, Any]) -> Iterator[tuple[OptimizerState, Any]]:
        for name, optimizer in self._optimizers.items():
            yield optimizer, saved if name == SOLE_NAME else saved[_NAMED][name]


def _list(names: list[str]) -> str:
    return "one optimizer" if names == [SOLE_NAME] else f"the optimizers {names}"
