"""Warnings about what a user's own loop would lose at a resume."""

import atexit
import gc
import re
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.engine.loaders.parts import attributes_of
from halfstep.engine.run import folder_users
from halfstep.engine.run.context import Run
from halfstep.runtime import trees
from halfstep.runtime.system.console import warn

_SCHEDULER_CLASS = re.compile(r"Schedul|Warm[uU]p|Noam|Anneal|LR$")
_AVERAGE_CLASS = re.compile(r"EMA(?![A-Z])|Ema(?![a-z])|MovingAverage|AveragedModel")
_NESTING = 3
_SAMPLED_TENSORS = 16
_SAMPLED_ELEMENTS = 64

_unsaved: dict[Path, str] = {}
"""By run folder, what to say if the program ends now. A ``Stepper`` may be gone by then."""


class UnkeptWatch:
    """Looks for state that changes during training and that no checkpoint holds."""

    def __init__(self, run: Run, schedulers: object, is_resumed: bool) -> None:
        self._run = run
        self._schedulers = schedulers
        self._is_resumed = is_resumed
        self._has_looked = False
        self._is_a_recipe = False
        self._copies: list[tuple[weakref.ref[Any], int]] = []
        """What may be an average of the model, with its digest before the first step."""
        if run.checkpoints:
            _unsaved.pop(run.checkpoints.folder, None)
        run.kept.call_before_saves(self._before_save)

    def before_step(self, *, knows_the_position: bool) -> None:
        """Look around, at the first step. By then the program has made all its objects."""
        checkpoints = self._run.checkpoints
        if self._has_looked or checkpoints is None:
            return
        self._has_looked = True
        if self._is_resumed and not knows_the_position:
            warn(
                "The position of your own data loader is not kept, nor is anything else that "
                "keep= does not name. Unless the program finds its place by stepper.steps, use "
                "`for batch in stepper.over(loader)` to resume exactly.",
                "not_kept",
            )
        self._is_a_recipe = (checkpoints.folder / "config.json").exists()
        if not self._is_a_recipe:
            self._look_for_objects()

    def _before_save(self) -> None:
        """Name the copies of the model that have changed since the first step."""
        changed = []
        for reference, digest in self._copies:
            copy = reference()
            if copy is not None and weights_digest(copy) != digest:
                changed.append(copy)
        if changed:
            self._copies = []
            self._warn("unkept_average", changed, "looks like an average of the model (EMA)")
        if self._run.checkpoints:
            _unsaved.pop(self._run.checkpoints.folder, None)

    def after_step(self) -> None:
        """Keep track of the steps that would be lost if the program ended now."""
        checkpoints = self._run.checkpoints
        if checkpoints is None or self._is_a_recipe:
            return
        step = self._run.state.step
        saved_step = checkpoints.saved_step or 0
        if step <= saved_step:
            _unsaved.pop(checkpoints.folder, None)
            return
        _unsaved[checkpoints.folder] = (
            f"Steps {saved_step + 1} to {step} are not saved, so {checkpoints.folder} would resume "
            f"from step {saved_step}. Call stepper.save() before the program ends."
        )

    def close(self, *, has_crashed: bool) -> None:
        """Say now what would otherwise be said when the program ends."""
        if self._run.checkpoints:
            message = _unsaved.pop(self._run.checkpoints.folder, None)
            if message and not has_crashed:
                warn(message, "not_saved")

    def _look_for_objects(self) -> None:
        runner = self._run.runner
        model = runner.model
        kept = _reachable([self._schedulers, *self._run.kept.objects.values()])
        kept |= {id(module) for module in model.modules()}
        kept |= {id(other) for other in folder_users.models()}
        candidates = [one for one in _instances(type(model)) if id(one) not in kept]

        own_parameters = {id(parameter) for parameter in runner.trainable.parameters()}
        schedulers = [one for one in candidates if _schedules(one, own_parameters)]
        if schedulers:
            self._warn("unkept_scheduler", schedulers, "sets this optimizer's learning rate")
        shapes = _shapes(model)
        for one in candidates:
            is_copy = type(one) is type(model) and _shapes(one) == shapes
            if is_copy or _AVERAGE_CLASS.search(type(one).__name__):
                with suppress(Exception):  # it may be anything, and must not cost the run
                    self._copies.append((weakref.ref(one), weights_digest(one)))

    def _warn(self, kind: str, unkept: list[Any], role: str) -> None:
        names = sorted({type(one).__name__ for one in unkept})
        message = (
            f"A {' and a '.join(names)} {role}, but is not kept, so a resume would start it anew. "
            "Pass it to the Stepper in keep={...}."
        )
        warn(message, kind, classes=names)


def weights_digest(owner: Any) -> int:
    """Hash a few weights of a model, or of anything that holds tensors, on this process alone."""
    if isinstance(owner, nn.Module):
        tensors: Iterable[Tensor] = owner.parameters()
    else:
        tensors = trees.tensors(attributes_of(owner))
    every = [one for one in tensors if not (one.is_meta or nn.parameter.is_lazy(one))]
    samples = []
    for tensor in every[:: -max(len(every) // _SAMPLED_TENSORS, 1)]:
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        samples.append(local.detach().reshape(-1)[:_SAMPLED_ELEMENTS].tolist())
    return hash(str(samples))


def _instances(model_class: type) -> list[Any]:
    """Return the program's objects that may be a scheduler or a copy of the model."""
    everything = gc.get_objects()
    classes = {model_class}
    for cls in set(map(type, everything)):
        is_scheduler = any(_SCHEDULER_CLASS.search(base.__name__) for base in cls.__mro__)
        if is_scheduler or _AVERAGE_CLASS.search(cls.__name__):
            classes.add(cls)
    return [one for one in everything if type(one) in classes]


def _schedules(candidate: object, own_parameters: set[int]) -> bool:
    if isinstance(candidate, nn.Module | Optimizer):
        return False
    for value in attributes_of(candidate).values():
        if isinstance(value, Optimizer):
            parameters = (one for group in value.param_groups for one in group["params"])
            return any(id(parameter) in own_parameters for parameter in parameters)
    return False


def _reachable(roots: list[Any]) -> set[int]:
    """Return the ids of these objects and of those that they hold, such as wrapped schedulers."""
    found = {id(root) for root in roots}
    for _ in range(_NESTING):
        held: list[Any] = []
        for owner in roots:
            parts = trees.children(owner) if isinstance(owner, list | tuple | dict) else None
            held += (parts or attributes_of(owner)).values()
        roots = [one for one in held if id(one) not in found and not isinstance(one, Tensor)]
        found.update(id(one) for one in roots)
    return found


def _shapes(model: nn.Module) -> list[Any]:
    return [None if nn.parameter.is_lazy(one) else one.shape for one in model.parameters()]


@atexit.register
def _warn_at_exit() -> None:
    has_crashed = hasattr(sys, "last_value")
    for folder, message in _unsaved.items():
        if not has_crashed and folder.is_dir():
            warn(message, "not_saved")
