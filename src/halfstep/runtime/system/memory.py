"""Memory limits, which hold on a CPU too, and recognising that memory ran out."""

import math
import re
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from halfstep.runtime import torch_compat
from halfstep.runtime.errors import DoesNotFit, TrainingError, UsageError, first_line

_ALLOCATION_FAILURE = re.compile(
    r"out.of.memory|can't allocate memory|not enough memory|cudaErrorMemoryAllocation"
    r"|_ALLOC(ATION)?_FAILED"  # cuBLAS's, cuDNN's and cuFFT's
    r"|bad[ _]alloc|invalid buffer size",  # C++'s words, and Metal's for one tensor that is too big
    re.IGNORECASE,
)

# A library that finds no room for its handle or its workspace says these, but so it does for other
# reasons, such as a dtype that the GPU lacks.
_POSSIBLE_ALLOCATION_FAILURE = re.compile(
    r"unable to find an engine|unable to find a valid cuDNN algorithm"
    r"|CU[A-Z]+_STATUS_NOT_INITIALIZED|CU[A-Z]+(_STATUS)?_INTERNAL_ERROR",
    re.IGNORECASE,
)
_AMPLE_ROOM_BYTES = 2**30

_SIZE = re.compile(
    r"(?P<number>\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?"
)
_POWER_OF_PREFIX = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error means that an allocation failed, on any device."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if not isinstance(error, RuntimeError) or isinstance(error, TrainingError):
        return False
    if _ALLOCATION_FAILURE.search(str(error)):
        return True
    return bool(_POSSIBLE_ALLOCATION_FAILURE.search(str(error))) and not _gpus_have_ample_room()


def capacity(device: torch.device, limit: int | None) -> float:
    """Return the bytes that this process's tensors can take in all. On a CPU only a limit tells."""
    if device.type != "cuda":
        return limit or math.inf
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    allowed_bytes = torch.cuda.get_per_process_memory_fraction(device) * total_bytes
    return min(free_bytes + torch.cuda.memory_reserved(device), limit or allowed_bytes)


def _gpus_have_ample_room() -> bool:
    """Return whether this process uses a GPU, and could take much more of each that it uses."""
    if not torch.cuda.is_initialized():
        return False
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    try:
        room = [
            capacity(device, limit=None) - torch.cuda.memory_reserved(device)
            for device in devices
            if torch.cuda.memory_reserved(device)
        ]
    except RuntimeError:
        return False
    return min(room, default=0) > _AMPLE_ROOM_BYTES


@contextmanager
def explaining_shortage(doing: str) -> Iterator[None]:
    """Turn running out of memory into ``DoesNotFit``. ``doing`` follows "Memory ran out"."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        # PyTorch goes on for a paragraph, after the size that it tried to allocate.
        words = ". ".join(first_line(error).split(". ")[:2])
        raise DoesNotFit(f'Memory ran out {doing} ("{words}").') from error


def parse_bytes(size: str | float) -> int:
    """Convert ``"1.5GB"``, ``"512 MiB"``, ``"2g"`` or a number into bytes."""
    match = _SIZE.fullmatch(str(size).lower())
    if not match:
        raise UsageError(f"'{size}' is not a size. Write it like 512MB, 4GB or 1.5GiB.")
    base = 1024 if match["binary"] else 1000
    unit = base ** _POWER_OF_PREFIX[match["prefix"]]
    count = float(match["number"]) * unit
    if math.isinf(count):
        raise UsageError(f"'{size}' is too large a size. Write it like 512MB, 4GB or 1.5GiB.")
    return int(count)


def format_bytes(count: float) -> str:
    """Format a number of bytes in GB or MB."""
    if count >= 1e9:
        return f"{count / 1e9:.2f} GB"
    return f"{count / 1e6:.3g} MB"


def storage_bytes(tensors: Iterable[Tensor]) -> int:
    """Add up the bytes behind the dense tensors. A storage that several share counts once."""
    storages = (tensor.untyped_storage() for tensor in tensors if not tensor.is_sparse)
    bytes_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return sum(bytes_by_address.values())


class MemoryCounter(torch_compat.OperatorHook):
    """Counts the bytes of the tensors that are made inside it and are still alive.

    The count starts at ``base``. Once it passes ``limit``, the operator fails as it would on a full
    GPU. Scratch space inside a kernel is not seen.
    """

    def __init__(self, base: int, limit: int | None) -> None:
        super().__init__(torch_compat.MEMORY_COUNTING)
        if limit is not None:
            torch_compat.MEMORY_COUNTING.require("Leave out the memory limit")
        self.live = base
        self.peak = base
        self._limit = limit
        self._counted_storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def on_operator(
        self, operator: torch_compat.Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Run the operator, count its new tensors, and enforce the limit."""
        result = operator(*args, **kwargs)
        if operator.is_view or torch_compat.is_in_place(operator):
            return result
        outputs = result if isinstance(result, list | tuple) else (result,)
        for output in outputs:
            if isinstance(output, Tensor) and output.layout == torch.strided:
                self._count(output.untyped_storage())
        self.peak = max(self.peak, self.live)
        if self._limit is not None and self.live > self._limit:
            raise torch.OutOfMemoryError(
                f"{format_bytes(self.live)} of tensors, over a limit of {format_bytes(self._limit)}"
            )
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        """Count the storage until it is freed, unless it is counted already."""
        key = id(storage)
        if key in self._counted_storages:
            return
        size = storage.nbytes()

        def on_freed(_reference: object) -> None:
            self.live -= size
            del self._counted_storages[key]

        self._counted_storages[key] = weakref.ref(storage, on_freed)
        self.live += size
