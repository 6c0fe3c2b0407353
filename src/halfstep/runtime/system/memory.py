"""Memory budgets, which hold on a CPU too, and recognising that one was exceeded."""

import re
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep.runtime.errors import UsageError

_ALLOCATION_FAILURE = re.compile(
    r"out of memory|can't allocate memory|not enough memory|_STATUS_ALLOC_FAILED"
    r"|bad[ _]alloc|invalid buffer size",  # C++'s words, and Metal's for one tensor that is too big
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_ALLOCATION_FAILURE.search(str(error)))


def parse_bytes(size: str | float) -> int:
    """``"1.5GB"``, ``"512 MiB"``, ``"2g"`` or a number of bytes."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:([kmgt])(i?))?b?", str(size).lower())
    if not match:
        raise UsageError(f"'{size}' is not a size. Write it like 512MB, 4GB or 1.5GiB.")
    number, prefix, binary = match.groups()
    power = " kmgt".index(prefix or " ")
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_bytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"


def storage_bytes(tensors: Iterable[Tensor]) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors if not tensor.is_sparse)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class LiveBytes(TorchDispatchMode):
    """Counts the bytes of the tensors made under it that are still alive, on top of ``base``, and
    fails as a full GPU would once they pass ``limit``. Scratch space inside a kernel is not seen.
    """

    def __init__(self, base: int, limit: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = base
        self._limit = limit
        self._watched: dict[int, weakref.ref[Any]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view or func._schema.is_mutable:
            return result
        for value in result if isinstance(result, list | tuple) else (result,):
            if isinstance(value, Tensor) and value.layout == torch.strided:
                self._count(value.untyped_storage())
        self.peak = max(self.peak, self.live)
        if self._limit is not None and self.live > self._limit:
            raise torch.OutOfMemoryError(
                f"{format_bytes(self.live)} of tensors, over a limit of {format_bytes(self._limit)}"
            )
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()

        def release(_: object) -> None:
            self.live -= size
            del self._watched[key]

        if key not in self._watched:
            self._watched[key] = weakref.ref(storage, release)
            self.live += size
