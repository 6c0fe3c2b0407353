"""Running a part of a pass once more, as it ran at first, without leaving a trace in the model.

The graph of the loss so far may hold the model's present state, and that of the second run needs
the earlier state until its backward pass. So the second run computes on copies.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep.engine.step.forward_state import ForwardState
from halfstep.engine.step.held_state import Table
from halfstep.runtime import seeding, torch_compat


class _Entry(NamedTuple):
    """An attribute, parameter or buffer in the dict in which its module keeps it."""

    table: Table
    name: str
    value: Any


class Rerun:
    """What a function of the model started from: random numbers, buffers and attributes."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._state = ForwardState.of(model)
        self._modules = torch_compat.all_modules(model)
        self._random_state = seeding.RandomState(device)
        self._buffers = [(module, name, buffer.clone()) for module, name, buffer in self._present()]
        self._watch = self._state.watch(self._modules, repeats_itself=True)

    def end_first_run(self) -> None:
        """Take note of what the function has changed."""
        self._watch.finish()

    def __call__(self, function: Callable[[], Any]) -> Any:
        """Run the function again."""
        with seeding.preserved(self._device), self._on_copies():
            self._random_state.restore()
            return function()

    @contextmanager
    def _on_copies(self) -> Iterator[None]:
        entries, absent = self._earlier_entries()
        tables = [vars(module) for module in self._modules]
        tables += [entry.table for entry in (*entries, *absent)]
        contents = [dict(table) for table in tables]
        buffers = self._present()
        try:
            for module, name, buffer in self._buffers:
                torch_compat.set_buffer(module, name, buffer.clone())
            for entry in entries:
                entry.table[entry.name] = entry.value
            for entry in absent:
                del entry.table[entry.name]
            yield
        finally:
            for module, name, buffer in buffers:
                torch_compat.set_buffer(module, name, buffer)
            for table, before in zip(tables, contents, strict=True):
                table.update(before)

    def _earlier_entries(self) -> tuple[list[_Entry], list[_Entry]]:
        """Copy what the first run changed as it was before, and list what that run added."""
        changes = self._watch.finish()
        if not changes:
            return [], []
        present = []
        for slot in dict.fromkeys(change.slot for change in changes):
            module = self._model.get_submodule(slot.module)
            own = torch_compat.own_tables(module)
            for table in (vars(module), own.parameters, own.buffers):
                if slot.name in table and not _is_trained(table[slot.name]):
                    present.append(_Entry(table, slot.name, table[slot.name]))

        # Go back for a moment, since only the changes know where in a value they lie.
        redo = self._state.watch(self._modules, repeats_itself=True)
        try:
            for change in changes:
                change.undo()
            entries = [self._copy_of(entry) for entry in present if entry.name in entry.table]
            absent = [entry for entry in present if entry.name not in entry.table]
        finally:
            for entry in present:
                entry.table[entry.name] = entry.value
            redo.restore()
        return entries, absent

    def _copy_of(self, entry: _Entry) -> _Entry:
        value = entry.table[entry.name]
        trained = filter(_is_trained, self._model.parameters())
        uncopied = {id(part): part for part in (*self._modules, *trained)}
        try:
            return entry._replace(value=deepcopy(value, uncopied))
        except (TypeError, RuntimeError):  # it holds a file, a lock or an activation
            return entry._replace(value=value)

    def _present(self) -> list[tuple[nn.Module, str, Tensor]]:
        return [
            (module, name, buffer)
            for module in torch_compat.modules_with_buffers(self._modules)
            for name, buffer in torch_compat.own_buffers(module).items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]


def _is_trained(value: Any) -> bool:
    return isinstance(value, nn.Parameter) and value.requires_grad
