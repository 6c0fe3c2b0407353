"""The optimizer and the scheduler in a checkpoint, and what happens when their settings change."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from halfstep.checkpoint import codec, weights
from halfstep.engine.step.runner import Runner
from halfstep.runtime import trees
from halfstep.runtime.errors import UsageError

# How an optimizer computes depends on the device, so these stay as the live optimizer has them.
_DEVICE_OPTIONS = ("fused", "foreach", "capturable")


class TrainingState:
    def __init__(self, runner: Runner, scheduler: LRScheduler | None) -> None:
        self._runner, self._scheduler = runner, scheduler
        optimizer = runner.optimizer
        self._new_groups = [dict(group) for group in optimizer.param_groups]
        self._new_scheduler = scheduler and _without_code(scheduler.state_dict())
        # What the user set can be read only off objects that have not been stepped yet.
        self._is_new = not optimizer.state and not (scheduler and scheduler.last_epoch > 0)
        self.settings = dict(self._settings()) if self._is_new else {}

    def _settings(self) -> Iterator[tuple[str, Any]]:
        for number, group in enumerate(self._new_groups):
            named = {"learning rate (lr)": group.get("initial_lr", group.get("lr"))}
            named |= {k: v for k, v in group.items() if k not in ("params", *_DEVICE_OPTIONS)}
            yield from _scalars(f"group {number}'s", named)
        yield from _scalars("the scheduler's", self._new_scheduler)

    def encode(self, tensors: codec.Tensors) -> dict[str, Any]:
        optimizer = self._runner.optimizer
        parts = {
            "optimizer": _without_code(optimizer.state_dict()),
            "scheduler": self._scheduler and _without_code(self._scheduler.state_dict()),
            "parameters": self._runner.parameters_outside_model(),
            "extra_state": weights.extra_state(self._runner.model),
            "classes": self._classes(),
            "settings": self.settings,
        }
        try:
            return {name: codec.encode(part, tensors, name) for name, part in parts.items()}
        except TypeError as error:
            raise UsageError(f"Cannot save a checkpoint: {error}.") from None

    def _classes(self) -> dict[str, str]:
        live = {"optimizer": self._runner.optimizer, "scheduler": self._scheduler}
        return {role: type(thing).__name__ for role, thing in live.items()}

    def mismatch(self, saved: dict[str, Any]) -> str | None:
        """A difference that cannot be accepted."""
        for role, now in self._classes().items():
            if (before := saved["classes"][role]) != now:
                return f"the {role} was {before} and is {now}"
        both = saved["optimizer"]["param_groups"], self._runner.optimizer.param_groups
        old, new = ([len(group["params"]) for group in groups] for groups in both)
        return None if old == new else "the optimizer's parameter groups have other sizes"

    def change(self, saved: dict[str, Any]) -> str | None:
        """The first setting that differs from the saved one."""
        for name, now in self.settings.items():
            if (before := saved["settings"].get(name, now)) != now:
                return f"{name} was {before}, not {now}"
        return None

    def load(self, saved: dict[str, Any], step: int) -> None:
        """With changed settings, the new schedule is run forward to ``step``."""
        optimizer, changed = self._runner.optimizer, self.change(saved)
        with torch.no_grad():
            outside = self._runner.parameters_outside_model()
            for parameter, value in zip(outside, saved["parameters"], strict=True):
                parameter.copy_(value)
        groups = saved["optimizer"]["param_groups"]
        for group, new in zip(groups, self._new_groups, strict=False):
            taken = (key for key in new if changed or key in _DEVICE_OPTIONS or key not in group)
            group.update({key: new[key] for key in taken if key != "params"})
        optimizer.load_state_dict(saved["optimizer"])
        if not self._is_new:
            self.settings = saved["settings"]
        if self._scheduler:
            # A copy, since loading takes a sequence of schedulers' state apart.
            state = _without_code(self._new_scheduler) if changed else saved["scheduler"]
            self._scheduler.load_state_dict(state)
            with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
                for _ in range(step if changed else 0):
                    self._scheduler.step()


def _scalars(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor) and value.numel() == 1:
        yield name, value.item()
    elif isinstance(value, bool | int | float | str):
        yield name, value
    for key, part in (trees.children(value) or {}).items():
        yield from _scalars(f"{name} {key}", part)


def _without_code(value: Any) -> Any:
    """A copy of the state without the functions that a constructor sets up again."""
    if type(value) is dict:
        return {key: _without_code(part) for key, part in value.items() if not callable(part)}
    return list(map(_without_code, value)) if type(value) is list else value
