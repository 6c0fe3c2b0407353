"""An optimizer and its scheduler in a checkpoint, and what happens when their settings change."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from halfstep.checkpoint import objects
from halfstep.engine.run import parameter_groups
from halfstep.engine.run.changes import Change
from halfstep.engine.step.optimizers import SOLE_NAME, describe, parameters_of, state_of
from halfstep.engine.step.trainable import Trainable
from halfstep.runtime import trees
from halfstep.runtime.errors import UsageError

# How an optimizer computes depends on the device, so these stay as the live optimizer has them.
_DEVICE_OPTIONS = ("fused", "foreach", "capturable")


class OptimizerState:
    """Saves and loads one optimizer with its scheduler.

    Checkpoints of earlier releases lack the entries ``groups`` and ``attributes``.
    """

    def __init__(
        self, name: str, model: nn.Module, optimizer: Optimizer, scheduler: LRScheduler | None
    ) -> None:
        has_state_dict = objects.is_stateful(scheduler)
        if scheduler is not None and not has_state_dict:
            raise UsageError(
                f"{describe(name, 'scheduler').capitalize()} needs state_dict() and "
                "load_state_dict(), or a resumed run would have the wrong learning rate. Add "
                "them, or give a function from the step number to a factor on the learning rate."
            )
        self._name = name
        self._model = model
        self._optimizer = optimizer
        self._trainable = Trainable(model, optimizer)
        self._scheduler: LRScheduler | None = scheduler
        self._initial_groups = [dict(group) for group in optimizer.param_groups]
        self._initial_attributes = _own_numbers(optimizer)
        self._initial_scheduler_state = self._scheduler_state()
        self._first_added_group = len(self._initial_groups)

        # What the user set can be read only off objects that have not been stepped yet.
        scheduler_has_stepped = getattr(scheduler, "last_epoch", 0) > 0
        self._knows_settings = not state_of(optimizer) and not scheduler_has_stepped
        self._settings = dict(self._read_settings()) if self._knows_settings else {}

    def state(self) -> dict[str, Any]:
        """Return what is to be saved. Its tensors are not copies."""
        trained = set(parameters_of(self._optimizer))
        frozen = [
            name
            for name, parameter in self._model.named_parameters()
            if parameter in trained and not parameter.requires_grad
        ]
        return {
            "optimizer": _without_functions(self._optimizer.state_dict()),
            "scheduler": self._scheduler_state(),
            "parameters": self._trainable.parameters_outside_model(),
            "classes": self._class_names(),
            "settings": self._settings,
            "groups": {
                "names": parameter_groups.names_in(self._optimizer, self._model),
                "first_added": self._first_added_group,
                "frozen": frozen,
            },
            "attributes": self._changed_attributes(),
        }

    def mismatch(self, saved: dict[str, Any]) -> str | None:
        """Describe a difference from the saved state that cannot be accepted, if there is one."""
        for role, class_name in self._class_names().items():
            saved_class = saved["classes"][role]
            if saved_class != class_name:
                return f"{describe(self._name, role)} was {saved_class} and is {class_name}"
        if "groups" not in saved:
            return self._mismatch_by_shapes(saved["optimizer"])

        # Either side may have groups that were added after the start, which the other lacks.
        saved_names = saved["groups"]["names"]
        names = parameter_groups.names_in(self._optimizer, self._model)
        common = min(len(saved_names), len(names))
        compared = max(common, saved["groups"]["first_added"], self._first_added_group)
        difference = parameter_groups.first_difference(saved_names[:compared], names[:compared])
        if difference:
            return f"{describe(self._name)} {difference}"
        if any(None in group for group in saved_names[len(names) :]):
            return (
                f"{describe(self._name)} had been given a group with parameters outside the model, "
                "which must be added again before the Stepper is made"
            )
        return None

    def _mismatch_by_shapes(self, saved: dict[str, Any]) -> str | None:
        if "param_groups" not in saved:
            return None
        saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
        if saved_sizes != [len(group["params"]) for group in self._optimizer.param_groups]:
            return "the optimizer's parameter groups have other sizes"
        if not type(self._optimizer).__module__.startswith("torch.optim."):
            return None  # its moments may have any shape
        for number, parameter in enumerate(parameters_of(self._optimizer)):
            moments = saved["state"].get(number, {})
            moment = moments.get("exp_avg", moments.get("momentum_buffer"))
            is_comparable = isinstance(moment, Tensor) and not nn.parameter.is_lazy(parameter)
            if is_comparable and moment.numel() != parameter.numel():
                return f"the optimizer's parameter {number} had the shape {tuple(moment.shape)}"
        return None

    def first_change(self, saved: dict[str, Any]) -> Change | None:
        """Return the first setting that differs from the saved one."""
        for name, value in self._settings.items():
            saved_value = saved["settings"].get(name, value)
            if saved_value != value:
                setting = name if self._name == SOLE_NAME else f"for '{self._name}', {name}"
                return Change.of(setting, saved=saved_value, requested=value)
        return None

    def load(self, saved: dict[str, Any], step: int) -> None:
        """Load the saved state. If settings have changed, the new ones hold from here on."""
        has_changed = self.first_change(saved) is not None
        if "groups" in saved:
            self._restore_added_groups(saved["groups"])
        with torch.no_grad():
            outside = self._trainable.parameters_outside_model()
            for parameter, value in zip(outside, saved["parameters"], strict=False):
                parameter.copy_(value)
        self._load_optimizer(saved["optimizer"], has_changed)
        self._load_attributes(saved.get("attributes", {}))
        if not self._knows_settings:
            self._settings = saved["settings"]
        if self._scheduler is None:
            return
        if has_changed:
            self._restart_schedule(self._scheduler, step)
        else:
            objects.load_into(self._scheduler, saved["scheduler"], self._trainable.device)

    def _restore_added_groups(self, saved: dict[str, Any]) -> None:
        optimizer = self._optimizer
        missing = saved["names"][len(optimizer.param_groups) :]
        parameter_groups.add_again(optimizer, self._model, missing, saved["frozen"])
        self._first_added_group = min(self._first_added_group, saved["first_added"])
        added = optimizer.param_groups[self._first_added_group :]
        if added:
            parameter_groups.ignore_adding_again(optimizer, added)

    def _load_optimizer(self, saved: dict[str, Any], has_changed: bool) -> None:
        if "param_groups" not in saved:  # so its loading may not move the tensors as PyTorch's does
            device = self._trainable.device
            saved = trees.map_tensors(lambda x: x.to(device) if x.ndim else x, saved)
        groups = _groups_in(saved)
        if groups and len(groups) < len(self._optimizer.param_groups):
            # After a rollback, later groups stay and start afresh.
            groups += _groups_in(self._optimizer.state_dict())[len(groups) :]
        self._renew_settings(groups, has_changed)
        self._optimizer.load_state_dict(saved)
        if not groups:
            self._renew_settings(self._optimizer.param_groups, has_changed)

    def _renew_settings(self, groups: list[dict[str, Any]], has_changed: bool) -> None:
        """Give saved groups the settings that they lack, and those that are the program's."""
        live_groups = self._optimizer.param_groups
        for number, group in enumerate(groups):
            is_initial = number < len(self._initial_groups)
            initial = self._initial_groups[number] if is_initial else live_groups[number]
            for key, value in initial.items():
                is_renewed = (has_changed and is_initial) or key in _DEVICE_OPTIONS
                if key != "params" and (is_renewed or key not in group):
                    group[key] = value

    def _changed_attributes(self) -> dict[str, Any]:
        """Return the attributes in which the optimizer keeps state outside its state dict.

        A number that has not changed since the start is a setting, which is the program's to give.
        """
        initial = self._initial_attributes if self._knows_settings else {}
        return {
            name: value
            for name, value in _own_numbers(self._optimizer).items()
            if isinstance(value, Tensor) or initial.get(name) != value
        }

    def _load_attributes(self, saved: dict[str, Any]) -> None:
        attributes = vars(self._optimizer)
        for name, value in (self._initial_attributes | saved).items():
            if isinstance(value, Tensor):
                present = attributes.get(name)
                device = present.device if isinstance(present, Tensor) else self._trainable.device
                attributes[name] = value.to(device)
            else:
                attributes[name] = value

    def _restart_schedule(self, scheduler: LRScheduler, step: int) -> None:
        """Run the new schedule forward from its start to ``step``."""
        objects.load_into(scheduler, self._initial_scheduler_state, self._trainable.device)
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
            for _ in range(step):
                scheduler.step()

    def _scheduler_state(self) -> Any:
        if self._scheduler is None:
            return None
        return _without_functions(objects.state_of(self._scheduler))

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


def _groups_in(state_dict: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a state dict's parameter groups. A wrapper may have them in its inner optimizer's."""
    if "param_groups" in state_dict:
        groups: list[dict[str, Any]] = state_dict["param_groups"]
        return groups
    inner = (_groups_in(part) for part in state_dict.values() if isinstance(part, dict))
    return next(filter(None, inner), [])


def _own_numbers(optimizer: Optimizer) -> dict[str, Any]:
    """Return the optimizer's attributes that are numbers or tensors, such as a count of steps."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if isinstance(value, int | float) or type(value) is Tensor
    }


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
