"""Tensors that PyTorch takes for CUDA's, so that its CUDA branches and autocast rules apply."""

import functools
import itertools
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from fake_gpu.timeline import Timeline

GPU = torch.device("cuda", 0)

NOT_A_NUMBER = 0xFF
"""Fresh memory is filled with this byte, which makes a NaN of every floating-point type."""

_ADDRESS_SPACE = 1 << 40
_addresses = itertools.count(_ADDRESS_SPACE, _ADDRESS_SPACE)


class Layout(NamedTuple):
    """How a tensor lies in its memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """Read a tensor's."""
        return cls(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)

    @property
    def bytes(self) -> int:
        """The memory that it needs."""
        if 0 in self.shape:
            return 0
        steps = zip(self.shape, self.strides, strict=True)
        last_element = self.offset + sum((size - 1) * stride for size, stride in steps)
        return (last_element + 1) * self.dtype.itemsize

    @property
    def steps(self) -> tuple[tuple[int, int], ...]:
        """The stride and the size of each dimension that has more than one element."""
        pairs = zip(self.strides, self.shape, strict=True)
        return tuple((stride, size) for stride, size in pairs if size != 1)

    @property
    def is_dense(self) -> bool:
        """Whether its elements lie in one block, in any order."""
        expected = 1
        for stride, size in sorted(self.steps):
            if stride != expected:
                return False
            expected *= size
        return True

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        """Make an ordinary tensor with this layout. No dispatch mode may be active."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


class Memory:
    """One allocation, which a tensor shares with its views."""

    def __init__(self, timeline: Timeline, size: int, has_values: bool) -> None:
        self._size = size
        self._has_values = has_values
        self._stream = None if timeline.open_capture else timeline.current_stream
        self.block = timeline.allocate()
        self.address = next(_addresses)
        self.is_used_on_another_stream = False

    @functools.cached_property
    def storage(self) -> torch.UntypedStorage:
        """Its bytes, on the CPU, or on the meta device if the GPU computes nothing."""
        if not self._has_values:
            return torch.UntypedStorage(self._size, device="meta")
        return torch.full((self._size,), NOT_A_NUMBER, dtype=torch.uint8).untyped_storage()

    def __del__(self) -> None:
        if self._stream is None:  # a graph's pool keeps it
            return
        self.block.generation += 1
        if not self.is_used_on_another_stream:
            self._stream.free_blocks.append(self.block)


class DeviceTensor(Tensor):
    """A tensor on the fake GPU. ``operators.Dispatcher`` runs the operators on it."""

    memory: Memory

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, layout: Layout, memory: Memory) -> Self:
        """Make a tensor, or a view, in some memory."""
        tensor = Tensor._make_wrapper_subclass(
            cls,
            layout.shape,
            strides=layout.strides,
            storage_offset=layout.offset,
            dtype=layout.dtype,
            device=GPU,
        )
        tensor.memory = memory
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Refuse: only the dispatch mode knows the GPU, and it sees every operator before this."""
        assert _get_current_dispatch_mode() is None
        raise RuntimeError(f"{func} was given a tensor of a fake GPU that is no longer installed")

    @property
    def data(self) -> Tensor:
        """As ``Tensor``'s."""
        return Tensor.data.__get__(self)

    @data.setter
    def data(self, other: "DeviceTensor") -> None:
        Tensor.data.__set__(self, other)
        self.memory = other.memory

    def data_ptr(self) -> int:
        """As ``Tensor``'s."""
        return self.memory.address + self.storage_offset() * self.element_size()

    def untyped_storage(self) -> torch.UntypedStorage:
        """As ``Tensor``'s."""
        with torch._C._DisableTorchDispatch():
            return self.memory.storage

    def tolist(self) -> Any:
        """As ``Tensor``'s, which refuses subclasses."""
        return self.detach().cpu().tolist()

    def record_stream(self, stream: object) -> None:
        """As ``Tensor``'s. The allocator then holds the memory back."""
        self.memory.is_used_on_another_stream = True

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy.__dict__ = self.__dict__ | {"memory": copy.memory}
        memo[id(self)] = copy
        return copy

    def __repr__(self) -> str:
        return f"DeviceTensor({tuple(self.shape)}, {self.dtype})"
