"""Lending whole weights to a model whose parameters are sharded, at the moment it reads them.

A weight is gathered, with the rest of its unit, when it is read as ``module.weight``, wherever that
happens. What is lent is a copy, which lives while anything refers to it, and only the last units
are kept. Autograd would keep them all for the backward pass, so it gets a note in their place, by
which they are gathered again.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from halfstep.runtime import torch_compat, trees
from halfstep.runtime.autocast import autocast_dtype
from halfstep.runtime.errors import UsageError

_RECENT_UNITS = 2
_GATHERS_BEFORE_KEEPING = 4
"""A unit that is needed more often is in a loop, as a recurrent cell is."""


class Address(NamedTuple):
    """Where a parameter is: its unit, and its number in that."""

    unit: int
    number: int


class Loans:
    """The whole weights that one use of the model has at hand."""

    def __init__(
        self,
        fetch: Callable[[int], list[Tensor]],
        addresses: Mapping[Tensor, Address],
        spare_bytes: float,
        on_return: Callable[[int, list[Tensor]], None] | None = None,
    ) -> None:
        """Start with no weights.

        Args:
            fetch: Gathers a unit.
            addresses: Those of the sharded parameters.
            spare_bytes: How much may go to keeping units that are needed again and again.
            on_return: Sees each unit's weights as they are given up.
        """
        self._fetch = fetch
        self._on_return = on_return
        self._addresses = addresses
        self._spare_bytes = spare_bytes
        self._kept: dict[int, list[Tensor]] = {}
        self._recent: dict[int, list[Tensor]] = {}
        self._gathers: Counter[int] = Counter()

    def lend(self, parameter: Tensor) -> Tensor:
        """Return the whole of a sharded parameter. Any other is returned as it is."""
        address = self._addresses.get(parameter)
        return parameter if address is None else self.of_unit(address.unit)[address.number]

    def keep(self, unit: int) -> None:
        """Gather a unit now, and keep it to the end."""
        if unit not in self._kept:
            self._kept[unit] = self._fetch(unit)

    def of_unit(self, unit: int) -> list[Tensor]:
        """Return a unit's whole weights."""
        if unit in self._kept:
            return self._kept[unit]
        weights = self._recent.pop(unit, None)
        if weights is None:
            while len(self._recent) >= _RECENT_UNITS:
                self._give_up(next(iter(self._recent)))
            weights = self._fetch(unit)
            self._gathers[unit] += 1
            size = sum(weight.nbytes for weight in weights)
            if self._gathers[unit] > _GATHERS_BEFORE_KEEPING and size <= self._spare_bytes:
                self._spare_bytes -= size
                self._kept[unit] = weights
                return weights
        self._recent[unit] = weights
        return weights

    def give_up_all(self) -> None:
        """End a use that went well."""
        for unit in [*self._kept, *self._recent]:
            self._give_up(unit)

    def clear(self) -> None:
        """Let go of all weights, without looking at them."""
        self._kept.clear()
        self._recent.clear()

    def _give_up(self, unit: int) -> None:
        weights = self._kept.pop(unit, None) or self._recent.pop(unit)
        if self._on_return:
            self._on_return(unit, weights)


class KeptLoans(Loans):
    """Loans that last to the end, so that whatever is written to the weights can be kept."""

    def of_unit(self, unit: int) -> list[Tensor]:
        """Return a unit's whole weights."""
        self.keep(unit)
        return super().of_unit(unit)


class _Gathered(torch.autograd.Function):
    """Joins a unit's weights to autograd's graph, which then hands over their gradients at once."""

    @staticmethod
    def forward(
        ctx: Any,
        _token: Tensor,
        weights: Mapping[Address, Tensor],
        on_gradients: Callable[[dict[Address, Tensor]], None],
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # a zero gradient would move a weight that was not used
        ctx.lent_addresses = list(weights)
        ctx.on_gradients = on_gradients
        return tuple(weights.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        pairs = zip(ctx.lent_addresses, gradients, strict=True)
        ctx.on_gradients({address: grad for address, grad in pairs if grad is not None})
        return None, None, None


class _Note(NamedTuple):
    """Stands for a view of a lent weight, or of its cast, that the backward pass needs."""

    address: Address
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Saved(NamedTuple):
    """Any other tensor that the backward pass needs."""

    tensor: Tensor
    version: int


class TrainingLoans(Loans):
    """The weights of one micro-batch's forward and backward pass."""

    def __init__(
        self,
        fetch: Callable[[int], list[Tensor]],
        addresses: Mapping[Tensor, Address],
        spare_bytes: float,
        on_return: Callable[[int, list[Tensor]], None] | None,
        *,
        parameters: Sequence[Sequence[Tensor]],
        linear_weights: Container[Tensor],
        on_gradients: Callable[[dict[Address, Tensor]], None],
    ) -> None:
        """``parameters`` are by unit. ``on_gradients`` gets a unit's gradients when all are in."""
        super().__init__(self._fetch_for_autograd, addresses, spare_bytes, on_return)
        self.is_in_backward = False
        self._fetch_values = fetch
        self._parameters = parameters
        self._linear_weights = linear_weights
        self._on_gradients = on_gradients
        self._by_storage: WeakKeyDictionary[torch.UntypedStorage, tuple[Address, torch.dtype]]
        self._by_storage = WeakKeyDictionary()

    def lend(self, parameter: Tensor) -> Tensor:
        """Return the whole weight, and a frozen one in the dtype in which it is to be used.

        Autocast's own copy of a frozen weight could not be told from an activation, and would be
        kept for the backward pass.
        """
        weight = super().lend(parameter)
        if weight is parameter:
            return weight
        is_half = weight.dtype in trees.HALF_TYPES
        if parameter.requires_grad:
            if is_half:
                raise UsageError(
                    "--shard model cannot train a half-precision weight that was frozen at the "
                    "start. Cast it to fp32 before the Stepper is made."
                )
            return weight

        dtype = torch.float32 if is_half else weight.dtype
        if dtype == torch.float32 and parameter in self._linear_weights:
            dtype = autocast_dtype(weight.device) or dtype
        cast = weight.to(dtype)
        self._by_storage[cast.untyped_storage()] = (self._addresses[parameter], dtype)
        return cast

    @contextmanager
    def saving_notes(self) -> Iterator[None]:
        """Keep the weights out of what autograd saves inside the block."""
        outer_pack = torch_compat.current_pack_hook()

        def pack(tensor: Tensor) -> _Note | _Saved:
            address = self._address_of(tensor)
            if address is not None:
                offset = int(tensor.storage_offset())
                return _Note(address, tensor.dtype, tensor.shape, tensor.stride(), offset)
            if outer_pack:
                outer_pack(tensor)  # it counts activations, to size the micro-batches
            return _Saved(tensor.detach(), torch_compat.version_of(tensor))

        with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
            yield

    def _fetch_for_autograd(self, unit: int) -> list[Tensor]:
        weights = self._fetch_values(unit)
        trained = {}
        for number, weight in enumerate(weights):
            self._by_storage[weight.untyped_storage()] = (Address(unit, number), weight.dtype)
            if self._parameters[unit][number].requires_grad:
                trained[Address(unit, number)] = weight
        if trained:
            # Also inside ``no_grad``, since later code may read the same copies with gradients.
            with torch.enable_grad():
                token = weights[0].new_empty(0).requires_grad_()
                joined = _Gathered.apply(token, trained, self._hand_over)  # type: ignore[no-untyped-call]
            for address, weight in zip(trained, joined, strict=True):
                weights[address.number] = weight
        return weights

    def _hand_over(self, gradients: dict[Address, Tensor]) -> None:
        self.is_in_backward = True
        if gradients:
            self._on_gradients(gradients)

    def _address_of(self, tensor: Tensor) -> Address | None:
        """Find the weight that a tensor is a view of, or of whose cast by autocast it is one."""
        if type(tensor) is not Tensor or tensor.layout != torch.strided:
            return None
        if tensor.untyped_storage() in self._by_storage:
            address, dtype = self._by_storage[tensor.untyped_storage()]
            return address if tensor.dtype == dtype else None

        cast = torch_compat.base_of(tensor)
        node = cast.grad_fn
        if node is None or node.name() != "ToCopyBackward0":
            return None
        source, output_number = node.next_functions[0]
        addresses = getattr(source, "lent_addresses", None)
        if addresses is None:
            return None
        address = addresses[output_number]
        device = self._parameters[address.unit][address.number].device
        is_plain_cast = cast.is_contiguous() and cast.device == device
        is_untouched = torch_compat.version_of(cast) == 0 and tensor.dtype == cast.dtype
        return address if is_plain_cast and is_untouched else None

    def _unpack(self, packed: _Note | _Saved) -> Tensor:
        self.is_in_backward = True
        if isinstance(packed, _Note):
            weight = self.of_unit(packed.address.unit)[packed.address.number].detach()
            return weight.to(packed.dtype).as_strided(packed.shape, packed.stride, packed.offset)
        # Autograd makes this check only of what it has saved itself.
        if torch_compat.version_of(packed.tensor) != packed.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(packed.tensor.shape)}"
            )
        return packed.tensor
