"""Looking inside a user's loader: its samplers and data sets, and their random generators."""

import inspect
import itertools
import json
import random
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

Generator = torch.Generator | random.Random | np.random.RandomState | np.random.Generator

_PART_NAMES = ("batch_sampler", "sampler", "dataset", "loader", "dataloader", "iterable")
_METHODS_THAT_DRAW = ("__getitem__", "__iter__", "__call__")
_MAX_DEPTH = 6
_MAX_WIDTH = 64
"""A longer container holds data, and not transforms."""
_MAX_VISITS = 2000


def parts_of(loader: object) -> dict[str, Any]:
    """Return the loader and all that it wraps, each once, by the attributes that lead there."""
    parts = {"loader": loader}
    waiting = deque(parts.items())
    while waiting:
        path, owner = waiting.popleft()
        for name in _PART_NAMES:
            part = attributes_of(owner).get(name)
            if part is not None and not any(part is known for known in parts.values()):
                parts[f"{path}.{name}"] = part
                waiting.append((f"{path}.{name}", part))
    return parts


def attributes_of(owner: object) -> dict[str, Any]:
    """Return an object's own attributes. This runs none of its properties."""
    attributes = getattr(owner, "__dict__", None)
    return attributes if isinstance(attributes, dict) else {}


def set_epoch(loader: object, epoch: int) -> None:
    """Tell the epoch to every part that wants it, as a ``DistributedSampler`` does."""
    for part in parts_of(loader).values():
        if callable(getattr(type(part), "set_epoch", None)):
            part.set_epoch(epoch)
        # A Lhotse sampler that has had a state loaded would not start from the beginning.
        if hasattr(type(part), "allow_iter_to_reset_state"):
            part.allow_iter_to_reset_state()


def is_from(value: object, package: str) -> bool:
    """Return whether the value's class, or one of its bases, is defined in that package."""
    return any(base.__module__.partition(".")[0] == package for base in type(value).__mro__)


def own_generators(roots: dict[str, Any]) -> dict[str, Generator]:
    """Find the random generators that these objects hold or name, apart from the global ones."""
    found: dict[str, Generator] = {}
    seen: dict[int, object] = {id(torch.default_generator): torch.default_generator}
    waiting = deque((path, root, 0) for path, root in roots.items())
    while waiting and len(seen) < _MAX_VISITS:
        path, value, depth = waiting.popleft()
        if id(value) in seen or isinstance(value, str | int | float | random.SystemRandom | None):
            continue
        seen[id(value)] = value
        if isinstance(value, Generator):
            found[path] = value
        elif depth < _MAX_DEPTH:
            waiting.extend((f"{path}.{key}", part, depth + 1) for key, part in _references(value))
    return found


def _references(value: Any) -> Iterator[tuple[object, object]]:
    if isinstance(value, list | tuple | dict):
        if len(value) <= _MAX_WIDTH:
            yield from value.items() if isinstance(value, dict) else enumerate(value)
    elif isinstance(value, partial):
        yield from enumerate((value.func, *value.args, *value.keywords.values()))
    elif inspect.ismethod(value):
        yield from enumerate((value.__self__, value.__func__))
    elif inspect.isfunction(value):
        yield from _named_generators(value)
    elif not (isinstance(value, type | torch.Tensor) or inspect.ismodule(value)):
        attributes = (item for item in attributes_of(value).items() if item[0] != "_iterator")
        yield from itertools.islice(attributes, _MAX_WIDTH)
        for name in _METHODS_THAT_DRAW:
            yield name, getattr(type(value), name, None)


def _named_generators(function: Any) -> Iterator[tuple[str, Generator]]:
    """Yield the generators that a function takes from its module or an enclosing function."""
    code = function.__code__
    values = {name: function.__globals__.get(name) for name in code.co_names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return ((name, value) for name, value in values.items() if isinstance(value, Generator))


def get_state(generator: Generator) -> Any:
    """Copy a generator's state."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state()


def set_state(generator: Generator, state: Any) -> None:
    """Give a generator a result of ``get_state``."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def reseed(generator: Generator, seed: int) -> None:
    """Seed a generator in place."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        bits: Any = generator.bit_generator
        bits.state = type(bits)(seed).state
    else:
        generator.seed(seed % 2**32)


def fingerprint(generators: Iterable[Generator]) -> int:
    """Hash the states of these generators and of the global ones, to tell whether any is used."""
    states = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
    states += map(get_state, generators)
    return hash(json.dumps(states, default=lambda array: array.tolist()))


def draw(generator: Generator) -> str:
    """Draw a number, as text from which a seed can be derived."""
    if isinstance(generator, torch.Generator):
        return str(torch.randint(2**62, (), generator=generator, device=generator.device).item())
    return str(generator.random())
