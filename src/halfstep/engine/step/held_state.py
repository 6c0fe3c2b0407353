"""Finding what a model holds beside its buffers, and that a forward pass could change."""

import copy
import dataclasses
from collections import deque
from collections.abc import Collection, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from halfstep.runtime import torch_compat

Table = dict[str, Any]
Container = list[Any] | dict[Any, Any] | set[Any] | deque[Any]

_NOT_STATE = frozenset(vars(nn.Module())) | {"forward"}
_STATELESS_PACKAGES = ("torch", "peft")
"""Their modules' attributes are settings, or are derived from parameters."""
_MAX_DEPTH = 3
_MAX_ENTRIES_SEARCHED = 1024
"""A longer container is more likely a vocabulary than state. It is watched once it has changed."""


class Slot(NamedTuple):
    """An attribute, parameter or buffer, by its module's dotted name and its own."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}" if self.module else self.name


class HeldTensor(NamedTuple):
    """A tensor in a slot, or somewhere inside what the slot holds."""

    slot: Slot
    tensor: Tensor
    is_likely_state: bool
    """False for what the optimizer trains, and for the weights of PyTorch's own layers."""


class Inventory:
    """The places in a model where a pass can leave a trace. Once made, it stays as it is."""

    def __init__(self, model: nn.Module, known_to_change: Collection[Slot]) -> None:
        self.tables: list[Table] = []
        """The dicts to which a pass may add a name."""
        self.table_owners: list[str] = []
        self.slots: list[Slot] = []
        self.slot_tables: list[Table] = []
        self.containers: list[tuple[Slot, Container]] = []
        self.long_containers: list[tuple[Slot, Container]] = []
        self.tensors: list[HeldTensor] = []
        self._known_to_change = known_to_change
        self._seen: set[int] = set()
        self._searched: dict[Slot, tuple[Table, str]] = {}
        """The slots that are not parameters, with their table and their module's package."""
        for name, module in model.named_modules():
            # A lazy module's first pass must stand, and a scripted one keeps its state in C++.
            if not isinstance(module, nn.modules.lazy.LazyModuleMixin | torch.jit.ScriptModule):
                self._add_module(name, module)
        self.names = [slot.name for slot in self.slots]

    def renewed(self, slots: set[Slot]) -> "Inventory | None":
        """Return a copy that has looked into these slots again, or ``None`` for a parameter's.

        Many models keep their last attention weights, and to search all modules takes long.
        """
        if not slots <= self._searched.keys():
            return None
        new = copy.copy(self)
        new.tensors = [held for held in self.tensors if held.slot not in slots]
        new.containers = [pair for pair in self.containers if pair[0] not in slots]
        new.long_containers = [pair for pair in self.long_containers if pair[0] not in slots]
        new._seen = {id(entry[1]) for entry in (*new.tensors, *new.containers)}
        for slot in sorted(slots):
            table, package = self._searched[slot]
            new._search(slot, table.get(slot.name), package, depth=0)
        return new

    def _add_module(self, module_name: str, module: nn.Module) -> None:
        package = type(module).__module__.partition(".")[0]
        is_stateless = package in _STATELESS_PACKAGES
        tables = torch_compat.own_tables(module)
        for name, parameter in tables.parameters.items():
            slot = self._add_slot(module_name, tables.parameters, name)
            if parameter is not None:
                may_be_codebook = not is_stateless or isinstance(module, nn.Embedding)
                self._add_tensor(slot, parameter, may_be_codebook and not parameter.requires_grad)
        persistent = {id(buffer) for buffer in torch_compat.persistent_buffers(module)}
        for name, buffer in tables.buffers.items():
            if id(buffer) not in persistent:
                self._add_and_search(module_name, tables.buffers, name, package)
        if is_stateless:
            return
        attributes = vars(module)
        for table in (attributes, *tables):
            self.tables.append(table)
            self.table_owners.append(module_name)
        for name in attributes:
            if name not in _NOT_STATE:
                self._add_and_search(module_name, attributes, name, package)

    def _add_and_search(self, module_name: str, table: Table, name: str, package: str) -> None:
        slot = self._add_slot(module_name, table, name)
        self._searched[slot] = (table, package)
        self._search(slot, table[name], package, depth=0)

    def _add_slot(self, module_name: str, table: Table, name: str) -> Slot:
        self.slots.append(Slot(module_name, name))
        self.slot_tables.append(table)
        return self.slots[-1]

    def _add_tensor(self, slot: Slot, tensor: Tensor, is_likely_state: bool) -> None:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or tensor.is_meta or tensor.is_quantized or tensor.is_inference():
            return
        if id(tensor) not in self._seen and tensor.numel() and 0 not in tensor.stride():
            self._seen.add(id(tensor))
            self.tensors.append(HeldTensor(slot, tensor, is_likely_state))

    def _search(self, slot: Slot, value: Any, package: str, depth: int) -> None:
        """Add the tensors and containers in a value."""
        if isinstance(value, np.ndarray) and _is_viewable(value):
            value = torch.from_numpy(value)
        if isinstance(value, Tensor):
            if not value.requires_grad:  # or it is an activation that was kept for a look
                self._add_tensor(slot, value, is_likely_state=True)
            return
        if is_helper(value, package):
            value = vars(value)
        is_container = isinstance(value, list | dict | set | deque | tuple)
        if not is_container or depth >= _MAX_DEPTH or id(value) in self._seen:
            return
        self._seen.add(id(value))
        is_long = len(value) > _MAX_ENTRIES_SEARCHED
        if not isinstance(value, tuple):
            is_watched = not is_long or slot in self._known_to_change
            (self.containers if is_watched else self.long_containers).append((slot, value))
        if not is_long:
            entries: Iterable[Any] = value.values() if isinstance(value, dict) else value
            for entry in entries:
                self._search(slot, entry, package, depth + 1)


def is_helper(value: Any, package: str) -> bool:
    """Return whether it is an object of the model's own code, such as a running mean's.

    A trainer, a logger or a tokenizer that the model refers to is none of its state.
    """
    if isinstance(value, type | nn.Module | Tensor) or not hasattr(value, "__dict__"):
        return False
    is_own = type(value).__module__.partition(".")[0] == package
    return is_own or isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value)


def _is_viewable(array: np.ndarray[Any, Any]) -> bool:
    is_numeric = array.dtype.kind in "bifc" and array.dtype.isnative and array.itemsize <= 8
    return bool(is_numeric and array.flags.writeable and array.flags.c_contiguous)
