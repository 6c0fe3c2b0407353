"""Undoing what a forward pass does to plain attributes and to parameters.

Assignments and changes to lists and dicts are found by comparing references. A tensor that is
written to must have been copied beforehand, and to copy a frozen base in each step would cost too
much. So the first pass shows which tensors change. Later passes copy those, and the smallest of
the others.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from halfstep.engine.step.containers import Contents, are_same, drop_last
from halfstep.engine.step.held_state import HeldTensor, Inventory, Slot, Table
from halfstep.runtime import torch_compat
from halfstep.runtime.system.console import warn

_FIRST_PASS_BYTES = 256 << 20
_EVERY_PASS_BYTES = 2 << 20
_EVERY_PASS_TENSORS = 16

_states_by_model: "WeakValueDictionary[int, ForwardState]" = WeakValueDictionary()

_NOTHING = Inventory(nn.Module(), known_to_change=())
_MISSING = object()
_SCALARS = (bool, int, float, str, type(None))


class Change(NamedTuple):
    """Something that a pass did to a slot."""

    slot: Slot
    undo: Callable[[], object]
    before: Any = None
    after: Any = None


class _Copy(NamedTuple):
    held: HeldTensor
    data: Tensor
    """The tensor's memory, from which an assignment to ``.data`` would part it."""
    values: Tensor


class _Division(NamedTuple):
    """Which tensors are copied before a pass, and what that was decided by."""

    basis: tuple[Inventory, set[int], int]
    copied: list[HeldTensor]
    others: list[HeldTensor]


class ForwardState:
    """What passes are known to change in one model. Everything that runs the model shares it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.resets: dict[Slot, list[Callable[[], object]]] = {}
        """The slots that applied steps have changed, and what gives each its first value back."""
        self.changing: set[Slot] = set()
        """The slots that any pass has changed."""
        self.unsaveable: set[Slot] = set()
        self.has_seen_a_pass = False
        self.inventory: Inventory | None = None
        self.refilled: set[Slot] = set()
        """The slots that may hold other tensors than the inventory has."""
        self._modules: Sequence[nn.Module] = ()
        self._values: list[Any] = []
        self._table_sizes: list[int] = []
        self._small: set[int] = set()
        self._division: _Division | None = None

    @classmethod
    def of(cls, model: nn.Module) -> "ForwardState":
        """Return the model's own. It lasts as long as a caller holds it."""
        return _states_by_model.setdefault(id(model), cls(model))

    def watch(self, modules: Sequence[nn.Module], repeats_itself: bool = False) -> "Watch":
        """Start to watch a pass. One that ``repeats_itself`` changes only what the first did."""
        if repeats_itself and self.has_seen_a_pass and not self.changing:
            return Watch(self, _NOTHING, values=[], extra=set())
        inventory = self._current_inventory(modules)
        if not self.has_seen_a_pass:
            extra = _smallest(inventory.tensors, _FIRST_PASS_BYTES)
        else:
            extra = set() if repeats_itself else self._small
        return Watch(self, inventory, self._values, extra)

    def divide(
        self, inventory: Inventory, extra: set[int]
    ) -> tuple[list[HeldTensor], list[HeldTensor]]:
        """Return the tensors that change or whose ids are in ``extra``, and the others."""
        basis = (inventory, extra, len(self.changing))  # which only ever grows
        if self._division is None or self._division.basis != basis:
            self._division = _Division(basis, copied=[], others=[])
            for held in inventory.tensors:
                is_copied = id(held.tensor) in extra or held.slot in self.changing
                (self._division.copied if is_copied else self._division.others).append(held)
        return self._division.copied, self._division.others

    def _current_inventory(self, modules: Sequence[nn.Module]) -> Inventory:
        inventory = self.inventory if are_same(modules, self._modules) else None
        if inventory and _sizes_in(inventory) == self._table_sizes:
            values = _values_in(inventory)
            differs = map(operator.is_not, values, self._values)
            for index in itertools.compress(range(len(values)), differs):
                if not isinstance(values[index], _SCALARS):
                    self.refilled.add(inventory.slots[index])
            self._values = values
            if not self.refilled:
                return inventory
            inventory = inventory.renewed(self.refilled)
        else:
            inventory = None
        if inventory is None:
            inventory = Inventory(self.model, self.changing)
            self._values = _values_in(inventory)
            self._table_sizes = _sizes_in(inventory)
        self.inventory = inventory
        self.refilled = set()
        self._modules = modules
        likely = [held for held in inventory.tensors if held.is_likely_state]
        self._small = _smallest(likely, _EVERY_PASS_BYTES, _EVERY_PASS_TENSORS)
        return inventory


class Watch:
    """The state before one pass, and after ``finish`` what the pass has changed."""

    def __init__(
        self, state: ForwardState, inventory: Inventory, values: list[Any], extra: set[int]
    ) -> None:
        self._state = state
        self._inventory = inventory
        self._values = values
        self._table_sizes = _sizes_in(inventory)
        self._is_first = not state.has_seen_a_pass
        containers = inventory.containers + (inventory.long_containers if self._is_first else [])
        self._contents = Contents(containers)
        self._long_sizes = [len(box) for _, box in inventory.long_containers]

        copied, others = state.divide(inventory, extra)
        self._copies = [self._copy(held) for held in copied]
        self._uncopied = [held for held in others if not held.tensor.requires_grad]
        self._versions = _versions(self._uncopied)
        self._copied_versions = _versions(copy.held for copy in self._copies)
        self._changes: list[Change] | None = None
        self._unsure: list[_Copy] = []
        self._lost: list[Slot] = []

    def _copy(self, held: HeldTensor) -> _Copy:
        data = held.tensor.data
        on_host = self._is_first and held.slot not in self._state.changing
        return _Copy(held, data, data.to("cpu", copy=True) if on_host else data.clone())

    def finish(self, is_complete: bool = False) -> list[Change]:
        """Find the changes, once. ``is_complete`` if the pass has run to its end."""
        if self._changes is not None:
            return self._changes
        changes = [*self._assignments(), *self._changed_containers(), *self._written_tensors()]
        if _versions(self._uncopied) != self._versions:
            pairs = zip(self._uncopied, _versions(self._uncopied), self._versions, strict=True)
            self._lost = [held.slot for held, now, before in pairs if now != before]
        state = self._state
        state.changing.update(change.slot for change in changes)
        state.changing.update(self._lost)
        state.has_seen_a_pass = state.has_seen_a_pass or is_complete
        self._changes = changes
        self._copies = []
        return changes

    def restore(self) -> None:
        """Undo the pass's changes."""
        for change in self.finish():
            change.undo()
        for copy in self._unsure:
            _restore_tensor(copy)
        for slot in self._lost:
            warn(
                f"The forward pass has changed '{slot}' for the first time, in a step that is "
                "replayed, so it counts twice this once. Make it a buffer to avoid that."
            )
        self._lost = []

    def commit(self) -> None:
        """Keep the changes, and note them as state that checkpoints must hold."""
        resets = self._state.resets
        new = [change for change in self.finish() if change.slot not in resets]
        for change in new:
            resets.setdefault(change.slot, []).append(change.undo)
        for slot in self._lost:
            resets.setdefault(slot, [])

    def count_newly_non_finite(self, device: torch.device) -> Tensor | None:
        """Count the values that were finite and no longer are, on the device. ``None`` for none."""
        flags = []
        for _, _, before, after in self.finish():
            if isinstance(before, float) and isinstance(after, float):
                if math.isfinite(before) and not math.isfinite(after):
                    flags.append(torch.ones((), dtype=torch.bool, device=device))
            elif _is_updated_statistic(before, after):
                was_finite = before.isfinite().all().to(device)
                flags.append(was_finite & ~after.isfinite().all().to(device))
        return torch.stack(flags).sum() if flags else None

    def _assignments(self) -> Iterable[Change]:
        inventory = self._inventory
        now = _values_in(inventory)
        differs = map(operator.is_not, now, self._values)
        for index in itertools.compress(range(len(now)), differs):
            slot = inventory.slots[index]
            before = self._values[index]
            after = now[index]
            # FSDP exchanges parameters for shards of them, and must not be interfered with.
            if _is_tensor_subclass(before) or _is_tensor_subclass(after):
                continue
            undo = partial(inventory.slot_tables[index].__setitem__, slot.name, before)
            yield Change(slot, undo, before, after)

        if _sizes_in(inventory) == self._table_sizes:
            return
        tables = zip(inventory.table_owners, inventory.tables, self._table_sizes, strict=True)
        for module_name, table, size in tables:
            for name in list(table)[size:]:  # a dict keeps the order of insertion
                yield Change(Slot(module_name, name), partial(_remove, table, name))

    def _changed_containers(self) -> Iterable[Change]:
        for slot, undo in self._contents.changes():
            self._state.refilled.add(slot)
            yield Change(slot, undo)
        if self._is_first:
            return
        for (slot, box), size in zip(
            self._inventory.long_containers, self._long_sizes, strict=True
        ):
            if len(box) != size:
                self._state.refilled.add(slot)
                grown_by = len(box) - size
                yield Change(slot, partial(drop_last, box, grown_by))

    def _written_tensors(self) -> Iterable[Change]:
        for copy, version in zip(self._copies, self._copied_versions, strict=True):
            slot, tensor, _ = copy.held
            is_written = (
                slot in self._state.changing
                or torch_compat.tensor_version(tensor) != version
                or not tensor.is_set_to(copy.data)
            )
            # A write through ``.data`` shows only in the values, which a GPU is not waited for.
            if not is_written and not copy.values.is_cpu:
                self._unsure.append(copy)
            elif is_written or not _same_bits(tensor.detach().cpu(), copy.values):
                yield Change(slot, partial(_restore_tensor, copy), copy.values, tensor.detach())


def _values_in(inventory: Inventory) -> list[Any]:
    return list(map(dict.get, inventory.slot_tables, inventory.names, itertools.repeat(_MISSING)))


def _sizes_in(inventory: Inventory) -> list[int]:
    return list(map(len, inventory.tables))


def _versions(tensors: Iterable[HeldTensor]) -> list[int | None]:
    return torch_compat.tensor_versions(held.tensor for held in tensors)


def _smallest(tensors: list[HeldTensor], max_bytes: int, max_count: int | None = None) -> set[int]:
    """Return the ids of as many as fit: the likeliest to be state first, then the smallest."""
    ordered = sorted(tensors, key=lambda held: (not held.is_likely_state, held.tensor.nbytes))
    chosen = set()
    for held in ordered[:max_count]:
        if held.tensor.nbytes <= max_bytes:
            chosen.add(id(held.tensor))
            max_bytes -= held.tensor.nbytes
    return chosen


def _remove(table: Table, name: str) -> None:
    table.pop(name, None)


def _restore_tensor(copy: _Copy) -> None:
    copy.held.tensor.data = copy.data
    copy.data.copy_(copy.values)


def _same_bits(x: Tensor, y: Tensor) -> bool:
    return torch.equal(x, y) or torch.allclose(x, y, rtol=0, atol=0, equal_nan=True)


def _is_tensor_subclass(value: Any) -> bool:
    return isinstance(value, Tensor) and type(value) not in (Tensor, nn.Parameter)


def _is_updated_statistic(before: Any, after: Any) -> bool:
    """Tell a running statistic from a kept activation, which has a gradient or another shape."""
    if not (isinstance(before, Tensor) and isinstance(after, Tensor)):
        return False
    return after.is_floating_point() and before.shape == after.shape and after.grad_fn is None
