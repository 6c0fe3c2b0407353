"""What a loader carries from one epoch into the next, and so needs to repeat an epoch's order.

That is the state of its own generators, and whatever its samplers change in themselves, such as a
count of epochs or a list of buckets that they shuffle in place.
"""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from halfstep.engine.loaders import parts
from halfstep.runtime.seeding import derive

Carried = dict[str, dict[str, Any]]
"""By path, a ``value``, and the ``origin``, which tells how the program had first made it."""

_DATA_ATTRIBUTES = ("data_source", "dataset")


class _Attribute(NamedTuple):
    owner: object
    name: str
    first_value: Any
    first_digest: int


class CarriedState:
    """Copies and restores what one loader carries."""

    def __init__(self, loader: object, generator_roots: dict[str, Any]) -> None:
        self._generator_roots = generator_roots
        self._attributes: dict[str, _Attribute] = {}
        for path, part in parts.parts_of(loader).items():
            if isinstance(part, DataLoader) or not hasattr(type(part), "__iter__"):
                continue
            for name, value in parts.attributes_of(part).items():
                digest = None if name in _DATA_ATTRIBUTES else _digest(value)
                if digest is not None:
                    attribute = _Attribute(part, name, copy.deepcopy(value), digest)
                    self._attributes[f"{path}.{name}"] = attribute
        self._origins = {path: _origin(one) for path, one in self._generators().items()}
        self._torch_generators = [
            one for one in self._generators().values() if isinstance(one, torch.Generator)
        ]
        self._as_left: list[tuple[torch.Generator, int, torch.Tensor]] = []

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Undo what others have drawn from the loader's generators since the last such block.

        Programs give one generator to their training and their validation loader, and a resume
        does not validate again.
        """
        for generator, seed, state in self._as_left:
            if not torch.equal(generator.get_state(), state) and not _is_reseeded(generator, seed):
                generator.set_state(state)
        yield
        self._as_left = [
            (one, one.initial_seed(), one.get_state()) for one in self._torch_generators
        ]

    def capture(self) -> Carried:
        """Copy the generators' states, and the attributes that are no longer as at first."""
        carried = {}
        for path, generator in self._generators().items():
            carried[path] = {"value": parts.get_state(generator), "origin": self._origins.get(path)}
        for path, attribute in self._attributes.items():
            value = getattr(attribute.owner, attribute.name, None)
            if _digest(value) not in (None, attribute.first_digest):
                carried[path] = {"value": copy.deepcopy(value), "origin": attribute.first_digest}
        return carried

    def restore(self, carried: Carried) -> None:
        """Make the loader as it was at ``capture``."""
        for attribute in self._attributes.values():
            if _digest(getattr(attribute.owner, attribute.name, None)) != attribute.first_digest:
                _assign(attribute, attribute.first_value)
        self._apply(carried)

    def go_on_from(self, carried: Carried, *, only_generators: bool) -> None:
        """Restore what was captured after an epoch, but for what the program has set anew since."""
        same = self.of_same_origin(carried)
        if only_generators:
            same = {path: one for path, one in same.items() if path in self._origins}
        self._apply(same)

    def of_same_origin(self, carried: Carried) -> Carried:
        """Pick what this program has made as the one that captured it had."""
        origins = self._origins | {path: one.first_digest for path, one in self._attributes.items()}
        return {path: one for path, one in carried.items() if one["origin"] == origins.get(path, 0)}

    def _apply(self, carried: Carried) -> None:
        self._as_left = []
        generators = self._generators()
        for path, saved in carried.items():
            if path in generators:
                parts.set_state(generators[path], saved["value"])
            elif path in self._attributes:
                _assign(self._attributes[path], saved["value"])

    def _generators(self) -> dict[str, parts.Generator]:
        return parts.own_generators(self._generator_roots)


def _assign(attribute: _Attribute, value: Any) -> None:
    live = getattr(attribute.owner, attribute.name, None)
    if isinstance(live, list) and isinstance(value, list):
        live[:] = copy.deepcopy(value)  # others may hold the same list
    else:
        vars(attribute.owner)[attribute.name] = copy.deepcopy(value)


def _is_reseeded(generator: torch.Generator, earlier_seed: int) -> bool:
    if generator.initial_seed() != earlier_seed:
        return True
    fresh = torch.Generator(generator.device).manual_seed(earlier_seed)
    return torch.equal(generator.get_state(), fresh.get_state())


def _origin(generator: parts.Generator) -> int:
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    return derive(json.dumps(parts.get_state(generator), default=_whole_numbers))


def _digest(value: object) -> int | None:
    """Hash a number, or a collection of indices or names. Anything else gives ``None``."""
    if value is None or isinstance(value, str) or (isinstance(value, list | dict) and not value):
        return None
    try:
        return derive(json.dumps(value, default=_whole_numbers))
    except (TypeError, ValueError):
        return None


def _whole_numbers(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iu":
        return value.tolist()
    if isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is data, and not an order")
