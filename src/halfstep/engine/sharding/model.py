"""``--shard model``: the weights, their gradients and the optimizer's state, divided by rows.

``exchange.py`` moves whole weights and gradients between the processes, and ``lending.py`` hands
the weights to the model. This file says when.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from halfstep.engine.sharding import conversion, row_updates
from halfstep.engine.sharding.base import Sharding
from halfstep.engine.sharding.exchange import Exchange
from halfstep.engine.sharding.gradients import PassGradients, ShardedSync, synced_norm
from halfstep.engine.sharding.lending import Address, KeptLoans, Loans, TrainingLoans
from halfstep.engine.step.activation_checkpointing import find_blocks
from halfstep.engine.step.forward_backward import LossSums
from halfstep.engine.step.half_weights import HALF_WEIGHTS
from halfstep.runtime import fast_paths, row_shards, torch_compat
from halfstep.runtime.cuda import graphs
from halfstep.runtime.cuda.fixed_shapes import FIXED_SHAPES
from halfstep.runtime.distributed import World
from halfstep.runtime.errors import TrainingError, UsageError
from halfstep.runtime.system import memory

T = TypeVar("T")

_MAX_STARTS = 8
_SHARE_OF_SPARE_MEMORY = 0.5
"""How much of the memory that is left may go to keeping whole weights."""

_by_model: weakref.WeakKeyDictionary[nn.Module, weakref.ref["ShardedModel"]]
_by_model = weakref.WeakKeyDictionary()


def lending_weights(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which any code can read the model's weights, if they are sharded."""
    reference = _by_model.get(model)
    sharded = reference and reference()
    return sharded.evaluating() if sharded else nullcontext()


class ShardedModel(Sharding):
    """Shards a model and its optimizer in place, and makes the model usable on any one process."""

    name = "model"
    reduces_in_the_pass = True
    unusable_paths = frozenset(
        path.name for path in (graphs.GRAPHS, FIXED_SHAPES, HALF_WEIGHTS, fast_paths.COMPILED)
    )

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        world: World,
        device: torch.device,
        memory_limit: int | None,
    ) -> None:
        """Shard the model and the optimizer. All processes must call it."""
        self.ranks = world.size
        self._world = world
        self._device = device
        self._optimizer = optimizer
        self._memory_limit = memory_limit
        self._loans: Loans | None = None
        units, self._parameters = conversion.shard_model(
            model, optimizer, world, device, self._lend
        )
        self._linear_weights = _linear_weights(model)
        self._addresses: dict[Tensor, Address] = {
            parameter: Address(unit, number)
            for unit, parameters in enumerate(self._parameters)
            for number, parameter in enumerate(parameters)
        }
        self._unit_bytes = {number: unit.whole_bytes for number, unit in units.items()}
        self._exchange = Exchange(units, self._parameters, world, device)
        self.working_bytes = self._exchange.working_bytes
        self.gradients = PassGradients()
        self.gradient_sync = ShardedSync(world, self.gradients)
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._has_updated = False
        self._reductions_at_last_drop = 0
        self._is_closed = False
        self._calls: list[ExitStack] = []

        for module in model.modules():
            torch_compat.intercept_parameters(module, self._lend)
        self._lend_when_called(model)
        _by_model[model] = weakref.ref(self)

    # What the step calls

    def updating(self, optimizer: torch.optim.Optimizer) -> AbstractContextManager[None]:
        """Have the optimizer update this process's rows."""
        self._has_updated = True
        return row_updates.on_own_rows(optimizer)

    def train(self, run_pass: Callable[[], T]) -> T:
        """Add the gradients of all processes' passes into the shards' ``.grad``.

        A process that starts its pass again drops the others' work too, so then all start again.
        """
        self._exchange.serve()  # COLLECTIVE. No measuring pass may go on beside this one.
        for _ in range(_MAX_STARTS):
            reductions_before = self._exchange.reductions
            self.gradients.is_for_update = True
            try:
                result = run_pass()
            finally:
                self.gradients.is_for_update = False
            has_dropped_a_sum = self._reductions_at_last_drop > reductions_before
            [restarts] = self._world.all_reduce_sum([has_dropped_a_sum])  # COLLECTIVE
            if not restarts:
                return result
        raise TrainingError(
            f"The pass had to start again {_MAX_STARTS} times. Use --shard optimizer."
        )

    @contextmanager
    def micro_batch(self, sums: LossSums) -> Iterator[None]:
        """Lend the weights to one forward and backward pass, and take their gradients."""
        self.gradients.begin_micro_batch(sums)
        loans = TrainingLoans(
            self._fetch,
            self._addresses,
            self._spare_bytes(),
            on_return=None if self._has_updated else self._refuse_changes,
            parameters=self._parameters,
            linear_weights=self._linear_weights,
            on_gradients=self._take_gradients,
        )
        with self._lending(loans), loans.saving_notes():
            if self._parameters[0]:
                loans.keep(0)
            yield

    def whole_on_host(self) -> AbstractContextManager[None]:
        """Lend copies on the host. One process may do so alone."""
        return self._lending(Loans(self._fetch_to_host, self._addresses, spare_bytes=0))

    def editing(self) -> AbstractContextManager[None]:
        """Lend whole weights as they are read, and in the end keep this process's rows of them."""
        return self._lending(KeptLoans(self._fetch_to_edit, self._addresses, 0, self._keep_changes))

    def drop_gradients(self) -> None:
        """Forget the last pass."""
        self.gradients.drop()
        self._reductions_at_last_drop = self._exchange.reductions

    def own_gradients(self, parameters: Sequence[Tensor]) -> list[Tensor | None]:
        """Return the gradients that the last measuring pass has left on the host."""
        return [
            self.gradients.on_host.get(p) if p in self._addresses else p.grad for p in parameters
        ]

    def gradient_norms(self) -> list[Tensor]:
        """Return the norms of the last pass's gradients, from before they were reduced."""
        return self.gradients.norms

    def synced_norm(self, parameters: Sequence[Tensor]) -> float:
        """Return the norm of the whole gradient."""
        return synced_norm(parameters, self._world)

    def shards_are_finite(self) -> bool:
        """Have every process check its rows."""
        return self._exchange.weights_are_finite()

    def close(self, *, is_failing: bool) -> None:
        """Serve the processes that still use the model, unless this one is failing."""
        if not self._is_closed and not is_failing:
            with suppress(TrainingError):  # they have ended without closing
                self._exchange.serve()
        self._is_closed = True

    # Using the model outside of a step

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Lend weights without gradients. If they all fit, they are gathered only once."""
        if self._loans is not None:
            yield
            return
        spare_bytes = self._spare_bytes()
        loans = Loans(self._fetch, self._addresses, spare_bytes)
        fits = sum(self._unit_bytes.values()) <= spare_bytes
        try:
            with self._lending(loans):
                for unit in self._unit_bytes:
                    if fits or unit == 0:
                        loans.keep(unit)
                yield
        finally:
            graphs.release()  # any that decoding has recorded would read the freed copies

    def _lend_when_called(self, model: nn.Module) -> None:
        """Let the user's own code call the model, a block, or any module outside of the blocks."""

        def before(*_: Any) -> None:
            self._calls.append(ExitStack())
            self._calls[-1].enter_context(self.evaluating())

        def after(*_: Any) -> None:
            if self._calls:
                self._calls.pop().close()

        blocks = find_blocks(model)
        inner = {module for block in blocks for module in block.modules()} - set(blocks)
        for module in model.modules():
            if module not in inner and next(module.parameters(), None) is not None:
                module.register_forward_pre_hook(before, prepend=True)
                module.register_forward_hook(after, always_call=True)

    # Lending

    @contextmanager
    def _lending(self, loans: Loans) -> Iterator[None]:
        outer = self._loans
        self._loans = loans
        try:
            yield
            loans.give_up_all()
        finally:
            self._loans = outer
            loans.clear()

    def _lend(self, parameter: Tensor) -> Tensor:
        return parameter if self._loans is None else self._loans.lend(parameter)

    @torch.no_grad()
    def _refuse_changes(self, unit: int, weights: list[Tensor]) -> None:
        """Raise if a pass has written to a lent copy, since that would be lost."""
        for parameter, weight in zip(self._parameters[unit], weights, strict=True):
            with torch_compat.without_operator_hooks():
                rows = row_shards.own_rows(weight, parameter)
                is_same = torch.allclose(rows, row_shards.local(parameter), 0, 0, equal_nan=True)
            if not is_same:
                raise UsageError(
                    "--shard model cannot be used: the forward pass changes the parameter "
                    f"'{self._names[parameter]}'. Do that in after_update, or use --shard "
                    "optimizer."
                )

    @torch.no_grad()
    def _keep_changes(self, unit: int, weights: list[Tensor]) -> None:
        """Keep what was done to lent copies: new values, freezing, or joining the optimizer."""
        by_copy = dict(zip(weights, self._parameters[unit], strict=True))
        for weight, parameter in by_copy.items():
            row_shards.local(parameter).copy_(row_shards.own_rows(weight, parameter))
            parameter.requires_grad_(weight.requires_grad)
        for group in self._optimizer.param_groups:
            group["params"] = [by_copy.get(member, member) for member in group["params"]]

    def _spare_bytes(self) -> float:
        capacity = memory.capacity(self._device, self._memory_limit)
        if math.isinf(capacity):
            return capacity
        own_bytes = sum(row_shards.local(parameter).nbytes for parameter in self._addresses)
        taken = 4 * own_bytes + self.working_bytes  # with gradients, and Adam's two moments
        return _SHARE_OF_SPARE_MEMORY * max(capacity - taken, 0)

    def _fetch(self, unit: int) -> list[Tensor]:
        return self._exchange.gather(unit, self._place_of(unit), self._device)

    def _fetch_to_host(self, unit: int) -> list[Tensor]:
        return self._exchange.gather(unit, place=0, device=torch.device("cpu"))

    def _fetch_to_edit(self, unit: int) -> list[Tensor]:
        pairs = zip(self._fetch(unit), self._parameters[unit], strict=True)
        return [nn.Parameter(weight, parameter.requires_grad) for weight, parameter in pairs]

    def _take_gradients(self, by_address: dict[Address, Tensor]) -> None:
        unit = next(iter(by_address)).unit
        parameters = self._parameters[unit]
        gradients = [by_address.get(Address(unit, number)) for number in range(len(parameters))]
        to_send = self.gradients.take(parameters, gradients)
        if to_send is not None:
            self._exchange.reduce(unit, self._place_of(unit) + 1, to_send)

    def _place_of(self, unit: int) -> int:
        """Number a pass's gathers, as if it ran the units in order and then in reverse.

        In the backward pass, each leaves the next number free for its unit's reduction.
        """
        if not isinstance(self._loans, TrainingLoans):
            return 0
        count = len(self._parameters)
        within = count + 2 * (count - unit) if self._loans.is_in_backward else unit
        return 4 * count * self.gradients.micro_batch_count + within


def _linear_weights(model: nn.Module) -> set[Tensor]:
    """Find the weights that only linear layers hold, and that autocast would therefore cast."""
    linear: set[Tensor] = {
        weight
        for module in model.modules()
        if isinstance(module, nn.Linear)
        for weight in torch_compat.own_parameters([module])
        if weight.ndim == 2
    }
    others = (module for module in model.modules() if not isinstance(module, nn.Linear))
    return linear - set(torch_compat.own_parameters(others))
