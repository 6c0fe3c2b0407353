"""What a checkpoint holds for the user's own loop: ``keep=``, and where ``over`` stands."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from halfstep.checkpoint import codec, objects
from halfstep.checkpoint.bundle import EMA
from halfstep.checkpoint.objects import Stateful
from halfstep.engine.run.changes import Change
from halfstep.optim.averaging import WeightAverage
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.seeding import CPU
from halfstep.runtime.system.console import warn


class Kept:
    """Encodes and loads the kept objects, which are taken to be the same on every process."""

    def __init__(
        self, keep: Mapping[str, Stateful] | None = None, device: torch.device = CPU
    ) -> None:
        self.average: WeightAverage | None = None
        """That of ``--ema``, which has a file of its own in each checkpoint."""
        if isinstance(keep, Mapping) and isinstance(keep.get(EMA), WeightAverage):
            keep = dict(keep)
            self.average = cast(WeightAverage, keep.pop(EMA))
        self.objects = _checked({} if keep is None else keep)
        self.loop: dict[str, Any] = {}
        """The record of ``Stepper.over``. Loading replaces it."""
        self._savers: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._device = device
        self.encode(codec.Uncopied())  # state that cannot be saved should fail now

    def call_before_saves(self, method: Callable[[], None]) -> None:
        """Have ``before_save`` call a method. A weak reference lets a run be freed at once."""
        self._savers.append(weakref.WeakMethod(method))

    def before_save(self) -> None:
        """Bring ``loop`` up to date. All processes must call it."""
        for reference in self._savers:
            method = reference()
            if method:
                method()

    def encode(self, tensors: codec.Tensors) -> dict[str, Any]:
        """Return the state as JSON, and add its tensors to ``tensors``."""
        states = {}
        for name, kept in self.objects.items():
            try:
                states[name] = codec.encode(objects.state_of(kept), tensors, f"keep.{name}")
            except TypeError as error:
                raise UsageError(
                    f"Cannot save keep['{name}']: {error}. Let its state_dict give tensors, "
                    "numbers, strings and containers of them."
                ) from None
        return {"objects": states, "loop": codec.encode(self.loop, tensors, "loop")}

    def changes(self, saved: dict[str, Any] | None) -> list[Change]:
        """List the saved objects that are no longer kept, whose state would be lost."""
        return [
            Change(f"keep['{name}']", "kept", "not kept", f"keep= had '{name}', and now lacks it")
            for name in (saved["objects"] if saved else ())
            if name not in self.objects
        ]

    def load(self, saved: dict[str, Any] | None, tensors: codec.Tensors) -> None:
        """Load a result of ``encode``. Checkpoints of earlier releases have none."""
        states = saved["objects"] if saved else {}
        for name in self.objects:
            if name in states:
                self.load_one(name, codec.decode(states[name], tensors))
            else:
                message = (
                    f"The checkpoint has no state for keep['{name}'], so that goes on as this "
                    "program has made it."
                )
                warn(message, "not_kept", name=name)
        self.loop = codec.decode(saved["loop"], tensors) if saved else {}

    def load_one(self, name: str, state: Any) -> None:
        """Load a result of ``objects.state_of`` into the object of that name."""
        kept = self.objects[name]
        try:
            objects.load_into(kept, state, self._device)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, LookupError, ValueError, TypeError, AttributeError) as error:
            raise UsageError(
                f"The saved state does not fit keep['{name}'], a {type(kept).__name__} "
                f"({first_line(error)}). Put it back as it was, or keep it under a new name."
            ) from error


def _checked(keep: object) -> dict[str, Stateful]:
    if not isinstance(keep, Mapping) or not all(isinstance(name, str) for name in keep):
        raise UsageError("keep must give each object a name, as in keep={'ema': ema}.")
    for name, kept in keep.items():
        if not objects.is_stateful(kept):
            raise UsageError(
                f"keep['{name}'] is a {type(kept).__name__}, which lacks state_dict or "
                "load_state_dict. Wrap it in an object that has both."
            )
    return dict(keep)
