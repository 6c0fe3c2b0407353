"""The optimizer and the scheduler in a checkpoint, and what happens when their settings change."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from halfstep.checkpoint import codec, weights
from halfstep.engine.run.changes import Change
from halfstep.engine.step.trainable import Trainable
from halfstep.runtime import trees
from halfstep.runtime.errors import UsageError

# How an optimizer computes depends on the device, so these stay as the live optimizer has them.
_DEVICE_OPTIONS = ("fused", "foreach", "capturable")


class TrainingState:
    """Encodes and loads all of training's state but the model's tensors and the run's ``State``."""

    def __init__(self, trainable: Trainable, scheduler: LRScheduler | None) -> None:
        self._trainable = trainable
        self._optimizer = trainable.optimizer
        self._scheduler = scheduler
        self._initial_groups = [dict(group) for group in self._optimizer.param_groups]
        self._initial_scheduler_state = self._scheduler_state()

        # What the user set can be read only off objects that have not been stepped yet.
        scheduler_has_stepped = scheduler is not None and scheduler.last_epoch > 0
        self._knows_settings = not self._optimizer.state and not scheduler_has_stepped
        self._settings = dict(self._read_settings()) if self._knows_settings else {}

    def encode(self, tensors: codec.Tensors) -> dict[str, Any]:
        """Return the state as JSON, and add its tensors to ``tensors``."""
        parts = {
            "optimizer": _without_functions(self._optimizer.state_dict()),
            "scheduler": self._scheduler_state(),
            "parameters": self._trainable.parameters_outside_model(),
            "extra_state": weights.extra_state(self._trainable.model),
            "classes": self._class_names(),
            "settings": self._settings,
        }
        try:
            return {name: codec.encode(part, tensors, name) for name, part in parts.items()}
        except TypeError as error:
            raise UsageError(f"Cannot save a checkpoint: {error}.") from None

    def mismatch(self, saved: dict[str, Any]) -> str | None:
        """Describe a difference from the saved state that cannot be accepted, if there is one."""
        for role, class_name in self._class_names().items():
            if saved["classes"][role] != class_name:
                return f"the {role} was {saved['classes'][role]} and is {class_name}"
        saved_sizes = [len(group["params"]) for group in saved["optimizer"]["param_groups"]]
        sizes = [len(group["params"]) for group in self._optimizer.param_groups]
        if sizes != saved_sizes:
            return "the optimizer's parameter groups have other sizes"
        return None

    def first_change(self, saved: dict[str, Any]) -> Change | None:
        """Return the first setting that differs from the saved one."""
        for name, value in self._settings.items():
            saved_value = saved["settings"].get(name, value)
            if saved_value != value:
                return Change.of(name, saved=saved_value, requested=value)
        return None

    def load(self, saved: dict[str, Any], step: int) -> None:
        """Load the saved state. If settings have changed, the new ones hold from here on."""
        has_changed = self.first_change(saved) is not None
        with torch.no_grad():
            outside = self._trainable.parameters_outside_model()
            for parameter, value in zip(outside, saved["parameters"], strict=True):
                parameter.copy_(value)
        self._load_optimizer(saved["optimizer"], has_changed)
        if not self._knows_settings:
            self._settings = saved["settings"]
        if self._scheduler is None:
            return
        if has_changed:
            self._restart_schedule(self._scheduler, step)
        else:
            self._scheduler.load_state_dict(saved["scheduler"])

    def _load_optimizer(self, saved: dict[str, Any], has_changed: bool) -> None:
        for group, initial in zip(saved["param_groups"], self._initial_groups, strict=False):
            for key, value in initial.items():
                if key != "params" and (has_changed or key in _DEVICE_OPTIONS or key not in group):
                    group[key] = value
        self._optimizer.load_state_dict(saved)

    def _restart_schedule(self, scheduler: LRScheduler, step: int) -> None:
        """Run the new schedule forward from its start to ``step``."""
        # A copy, since loading takes a sequence of schedulers' state apart.
        scheduler.load_state_dict(_without_functions(self._initial_scheduler_state))
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
            for _ in range(step):
                scheduler.step()

    def _scheduler_state(self) -> Any:
        return None if self._scheduler is None else _without_functions(self._scheduler.state_dict())

    def _class_names(self) -> dict[str, str]:
        return {
            "optimizer": type(self._optimizer).__name__,
            "scheduler": type(self._scheduler).__name__,
        }

    def _read_settings(self) -> Iterator[tuple[str, Any]]:
        """Yield what the user set. The names are shown in messages, and stored in checkpoints."""
        for number, group in enumerate(self._initial_groups):
            settings = {"learning rate (lr)": group.get("initial_lr", group.get("lr"))}
            for key, value in group.items():
                if key != "params" and key not in _DEVICE_OPTIONS:
                    settings[key] = value
            yield from _named_scalars(f"group {number}'s", settings)
        yield from _named_scalars("the scheduler's", self._initial_scheduler_state)


def _named_scalars(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the scalars in a nested value, each named by the keys that lead to it."""
    if isinstance(value, Tensor) and value.numel() == 1:
        yield name, value.item()
    elif isinstance(value, bool | int | float | str):
        yield name, value
    children = trees.children(value) or {}
    for key, child in children.items():
        yield from _named_scalars(f"{name} {key}", child)


def _without_functions(value: Any) -> Any:
    """Copy a state dict, leaving out the functions that a constructor sets up again."""
    if type(value) is dict:
        return {key: _without_functions(part) for key, part in value.items() if not callable(part)}
    if type(value) is list:
        return [_without_functions(part) for part in value]
    return value
