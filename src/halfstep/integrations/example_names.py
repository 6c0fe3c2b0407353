"""Finding out which of a data set's examples a batch holds, though the batch does not say.

Nothing is added to the batches, and a healthy step only notes the sampler's indices. When a batch
turns out bad, the last few are loaded again and compared with it.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from halfstep.runtime import seeding, trees

RowNamer = Callable[[Sequence[int] | None], list[str] | None]
"""Names some rows of a batch, or all of them for ``None``. It gives ``None`` if it cannot."""

_NAME_COLUMNS = ("id", "ids", "utterance_id", "utt_id", "audio_id", "path", "file", "file_name")
_BATCHES_READ_AHEAD = 2  # by the wrappers around a loader


class ExampleFinder:
    """Follows the batch sampler of a ``DataLoader`` over a data set that has indices."""

    def __init__(self, loader: DataLoader[Any], raw_dataset: Any, batches_in_use: int) -> None:
        """``raw_dataset`` is the loader's data set before any columns were removed from it."""
        assert loader.batch_sampler is not None
        prefetched = loader.num_workers * (loader.prefetch_factor or 0)
        self._loader = loader
        self._raw_dataset = raw_dataset
        self._sampler = _NotingSampler(
            loader.batch_sampler, batches_in_use + prefetched + _BATCHES_READ_AHEAD
        )
        vars(loader)["batch_sampler"] = self._sampler  # which a loader does not let one assign

    def namer(self, batch: Any) -> RowNamer:
        """Return a function that names rows of a batch that the loader has just given."""

        @cache
        def indices() -> Sequence[Any] | None:
            # A name is not worth a failure, whatever the user's data set raises.
            with suppress(Exception), seeding.preserved():
                return self._find(batch)
            return None

        def name_rows(rows: Sequence[int] | None) -> list[str] | None:
            found = indices()
            if found is None:
                return None
            return [self._name(found[row]) for row in rows or range(len(found))]

        return name_rows

    def _find(self, batch: Any) -> Sequence[Any] | None:
        """Return the batch's indices, if exactly one of the recent batches is like it."""
        wanted = [tensor.cpu() for tensor in trees.tensors(batch)]
        identical = []
        with_same_labels = []  # augmentation gives other audio each time
        for indices in dict.fromkeys(self._sampler.recent):
            if len(indices) != trees.row_count(batch):
                continue
            examples = [self._loader.dataset[index] for index in indices]
            loaded = list(trees.tensors(self._loader.collate_fn(examples)))
            if _are_equal(loaded, wanted):
                identical.append(indices)
            elif _integers(wanted) and _are_equal(_integers(loaded), _integers(wanted)):
                with_same_labels.append(indices)
        matches = identical or with_same_labels
        return matches[0] if len(matches) == 1 else None

    def _name(self, index: Any) -> str:
        place = f"train_dataset[{index}]"
        with suppress(Exception), seeding.preserved():
            is_same_data = len(self._raw_dataset) == len(self._loader.dataset)  # type: ignore[arg-type]
            example = self._raw_dataset[index] if is_same_data else None
            if isinstance(example, Mapping):
                for column in _NAME_COLUMNS:
                    if isinstance(example.get(column), str | int):
                        return f"{example[column]} ({place})"
        return place


class _NotingSampler:
    """A batch sampler that remembers its last batches. In all else it is the one that it wraps."""

    def __init__(self, wrapped: Iterable[list[Any]], remembered: int) -> None:
        self.wrapped = wrapped
        self.recent: deque[tuple[Any, ...]] = deque(maxlen=remembered)

    def __iter__(self) -> Iterator[list[Any]]:
        return map(self._note, self.wrapped)

    def __len__(self) -> int:
        return len(self.wrapped)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped":  # while it is being unpickled
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def _note(self, indices: list[Any]) -> list[Any]:
        self.recent.append(tuple(indices))
        return indices


def _integers(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if not tensor.is_floating_point()]


def _are_equal(tensors: list[Tensor], others: list[Tensor]) -> bool:
    if [(x.shape, x.dtype) for x in tensors] != [(x.shape, x.dtype) for x in others]:
        return False
    pairs = zip(tensors, others, strict=True)
    return all(torch.allclose(x, other, rtol=0, atol=0, equal_nan=True) for x, other in pairs)
