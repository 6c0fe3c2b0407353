"""Undoing what a forward pass does to a model's buffers."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep.engine.step.trainable import is_expanded
from halfstep.runtime import torch_compat
from halfstep.runtime.cuda.transfer import copy_together


class _SavedModule(NamedTuple):
    """The objects that a module's buffers and plain attributes referred to."""

    module: nn.Module
    buffers: dict[str, Tensor | None]
    attributes: dict[str, Any]


class BufferSnapshot:
    """A copy of some modules' buffers. It covers both changes in place and new assignments."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._saved = [
            _SavedModule(module, dict(torch_compat.own_buffers(module)), dict(vars(module)))
            for module in torch_compat.modules_with_buffers(modules)
        ]
        self._originals = self._current_buffers()
        self._copies = _clone_all(self._originals)

    def _current_buffers(self) -> list[Tensor]:
        return [
            buffer
            for saved in self._saved
            for buffer in torch_compat.own_buffers(saved.module).values()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]

    @torch.no_grad()
    def restore(self) -> None:
        """Give each module its original buffers back, and each buffer its original values."""
        for saved in self._saved:
            _undo_assignments(saved)
        for original, copy in zip(self._originals, self._copies, strict=True):
            was_resized = original.shape != copy.shape
            if was_resized or is_expanded(original):
                original.data = copy.clone()
            else:
                original.copy_(copy)

    @torch.no_grad()
    def count_newly_non_finite(self) -> Tensor | None:
        """Count how many more buffers are not finite than in the snapshot, as a device scalar.

        It is a difference because a mask may hold -inf on purpose. ``None`` if no buffer is float.
        """
        now = _floats(self._current_buffers())
        before = _floats(self._copies)
        if not now:
            return None
        norms = [norm.to(now[0].device) for norm in torch_compat.foreach_norm([*now, *before])]
        is_finite = torch.stack(norms) < math.inf
        finite_now, finite_before = is_finite.split([len(now), len(before)])
        difference: Tensor = finite_before.sum() - finite_now.sum()
        new_buffers = len(now) - len(before)
        return difference + new_buffers if new_buffers else difference


def _undo_assignments(saved: _SavedModule) -> None:
    current = torch_compat.own_buffers(saved.module)
    if all(current.get(name) is buffer for name, buffer in saved.buffers.items()):
        return
    for name, buffer in saved.buffers.items():
        torch_compat.set_buffer(saved.module, name, buffer)
    # A cache that was rebuilt keeps its length, or the like, in a plain attribute.
    attributes = {name: value for name, value in saved.attributes.items() if name != "forward"}
    vars(saved.module).update(attributes)


@torch.no_grad()
def _clone_all(buffers: list[Tensor]) -> list[Tensor]:
    if any(buffer.layout != torch.strided or buffer.is_quantized for buffer in buffers):
        return [buffer.clone() for buffer in buffers]
    copies = [torch.empty_like(buffer) for buffer in buffers]
    copy_together(copies, buffers)
    return copies


def _floats(buffers: list[Tensor]) -> list[Tensor]:
    return [buffer for buffer in buffers if buffer.is_floating_point() and buffer.numel()]
