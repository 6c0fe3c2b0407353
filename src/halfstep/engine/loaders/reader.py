"""The interface by which any loader is read from the middle of an epoch."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from halfstep.engine.loaders.parts import is_from
from halfstep.runtime import trees
from halfstep.runtime.seeding import derive

_DIGESTED_LEAVES = 8
_DIGESTED_ELEMENTS = 8


class Read(NamedTuple):
    """A batch, with a digest by which it is known again after a resume."""

    batch: Any
    digest: int


class Reader(Protocol):
    """Gives an epoch's batches, which depend only on its seed and what the loader carries."""

    generator_roots: dict[str, Any]
    """The objects whose own generators decide the order."""
    reads_what_it_skips: bool

    @property
    def may_shuffle(self) -> bool:
        """Whether its order may rest on random numbers that its ``state`` lacks."""

    def open(self, epoch: int, skip: int, state: Any, behind: int = 0) -> int | None:
        """Start an epoch after ``skip`` batches.

        If a result of ``state`` is given, only the ``behind`` batches since then are read again.

        Returns:
            The digest of the last batch that was skipped, if any was.
        """

    def read(self) -> Read | None:
        """Return the next batch, or ``None`` at the end of the epoch."""

    def state(self) -> Any:
        """Copy the loader's own record of where it stands, or return ``None`` if it has none."""

    def length(self) -> int | None:
        """Return the batches in an epoch, if that is certain."""

    def close(self, *, after_a_death: bool = False) -> None:
        """End the workers. The reader can be opened again."""


def digest_of(batch: Any) -> int:
    """Hash a few of a batch's values. It is cheap enough for every step, and reads no device."""
    return derive(*itertools.islice(_samples(batch), _DIGESTED_LEAVES))


def _samples(node: Any) -> Iterator[str]:
    if isinstance(node, Tensor | np.ndarray):
        yield _sample_of_array(node)
    elif isinstance(node, str | int | float | np.generic):
        yield ascii(node)
    elif is_from(node, "lhotse"):  # the ids of padded and mixed cuts are random
        cuts = node if hasattr(node, "ids") else [node]
        yield str([getattr(cut, "duration", None) for cut in cuts])
    else:
        for part in (trees.children(node) or {}).values():
            yield from _samples(part)


def _sample_of_array(array: Tensor | np.ndarray) -> str:
    if isinstance(array, Tensor):
        if array.is_nested:
            return ""
        if not array.is_cpu or array.layout != torch.strided:
            return str(array.shape)
    elif array.dtype.hasobject:
        return str(array.shape)
    flat = array.reshape(-1)
    stride = max(len(flat) // _DIGESTED_ELEMENTS, 1)
    return f"{array.shape} {flat[::stride].tolist()}"
