"""Frozen half-precision weights: they stay as they are, and a pass computes as if they were not."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor, nn

from halfstep.precision.formats import HALF_DTYPES, TOP_LEVEL, Numerics
from halfstep.runtime import row_shards, trees

_MATMUL_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)
_MAX_ELEMENTS_WRITTEN_BACK = 2**22
"""A pass may update statistics or a codebook, but not an embedding table larger than this."""


class _Half(NamedTuple):
    tensor: Tensor
    module_name: str
    is_matmul_operand: bool


class FrozenHalves:
    """A model's half-precision parameters and buffers."""

    def __init__(self, model: nn.Module) -> None:
        halves: dict[Tensor, _Half] = {}
        for name, module in model.named_modules():
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                # A sharded weight is widened as it is lent.
                if tensor.dtype not in trees.HALF_TYPES or row_shards.is_sharded(tensor):
                    continue
                half = _Half(tensor, name, isinstance(module, _MATMUL_LAYERS))
                if tensor not in halves or not half.is_matmul_operand:  # it may be tied
                    halves[tensor] = half
        self._halves = list(halves.values())

    @contextmanager
    def widened(self, numerics: Numerics) -> Iterator[None]:
        """Hold them in fp32 inside the block, but for those that autocast would round back."""
        originals = []
        try:
            for half in self._halves:
                tensor = half.tensor
                if tensor.dtype not in trees.HALF_TYPES:
                    continue
                if tensor.requires_grad:  # it has been unfrozen, and is a master weight from now on
                    tensor.data = tensor.data.float()
                elif not _is_used_as_it_is(half, numerics):
                    originals.append((half, tensor.data))
                    tensor.data = tensor.data.float()
            yield
        finally:
            for (tensor, _, is_matmul_operand), original in originals:
                may_be_state = not is_matmul_operand and tensor.shape == original.shape
                if may_be_state and tensor.numel() <= _MAX_ELEMENTS_WRITTEN_BACK:
                    original.copy_(tensor.data)
                tensor.data = original


def _is_used_as_it_is(half: _Half, numerics: Numerics) -> bool:
    if not half.is_matmul_operand or half.tensor.dtype != HALF_DTYPES.get(numerics.precision):
        return False
    name = f"{half.module_name}."
    return not any(pin == TOP_LEVEL or name.startswith(f"{pin}.") for pin in numerics.pins)
