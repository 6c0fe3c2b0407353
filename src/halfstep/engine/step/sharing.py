"""``shared``: one forward pass, such as a generator's, for all the losses of a step.

The first loss that asks computes the result. A later loss that trains none of the weights behind it
gets its values. One that does gets the result with its graph, if that could be kept. If not, the
result is computed again from the same random numbers and state, and leaves no trace that time.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.engine.step.autograd_graph import leaves_of
from halfstep.engine.step.graph_checks import PARTS_OF_LOSSES, NotRecordable
from halfstep.engine.step.half_weights import HALF_WEIGHTS
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.optimizers import parameters_of
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.rerun import Rerun
from halfstep.runtime import trees
from halfstep.runtime.errors import UsageError

T = TypeVar("T")
_Function = Callable[[Any, Any], Any]


def shared(function: Callable[[Any, Any], T]) -> Callable[[Any, Any], T]:
    """Decorate ``function(model, batch)`` so that the losses of one step share one result of it.

    This is how a GAN runs its generator once for both the discriminator's loss and its own. Each
    loss calls the function with the model and the batch that it was given. With one optimizer, or
    outside a step, it is an ordinary function.

    With several micro-batches, or in a replay, it is run again for the loss that needs its
    gradient, with the same random numbers. State such as a batch norm's still moves only once.
    """

    @functools.wraps(function)
    def call(model: Any, batch: Any) -> T:
        loss_call = _LOSS_CALL.get()
        if loss_call is None:
            return function(model, batch)
        result: T = loss_call.result_of(function, model, batch)
        return result

    PARTS_OF_LOSSES.add(call)
    return call


@dataclass(frozen=True)
class Turn:
    """One objective's pass over one micro-batch."""

    place: int
    """Of the objective, in the step's order."""
    batch_key: Hashable
    config: PassConfig
    may_keep_graph: bool
    """False beside other micro-batches, whose purpose is to hold one's activations at a time."""
    is_recorded: bool = False
    """Whether it is for a CUDA graph, in which no result can be computed a second time."""


@dataclass
class _Result:
    """What a shared function returned for one micro-batch, and what it started from."""

    turn: Turn
    values: Any
    with_graph: Any | None
    leaves: set[Tensor] | None
    """The tensors that it has a gradient for, or ``None`` if that may be any."""
    rerun: Rerun | None

    def depends_on(self, optimizers: Sequence[Optimizer]) -> bool:
        """Return whether the result may have a gradient for one of the optimizers."""
        if self.leaves is None:
            return bool(optimizers)
        return any(not self.leaves.isdisjoint(parameters_of(each)) for each in optimizers)


class SharedResults:
    """Holds what the shared functions have returned in the step in progress."""

    def __init__(self, optimizers: Sequence[Optimizer], device: torch.device) -> None:
        self._optimizers = optimizers
        self._device = device
        self._results: dict[Hashable, _Result] = {}
        self._turn: Turn | None = None

    def clear(self) -> None:
        """Let go of all results, as the weights that gave them are about to be others."""
        self._results.clear()

    def begin_pass(self, place: int) -> None:
        """Get ready for an objective's pass. What its failed passes computed is of no use."""
        results = self._results.items()
        self._results = {key: result for key, result in results if result.turn.place < place}

    def begin_turn(
        self, place: int, micro_batch: MicroBatch | None, config: PassConfig, may_keep_graph: bool
    ) -> None:
        """Note which micro-batch the next calls of a loss are for."""
        assert micro_batch is not None
        # A part that the model has refused is made again in another way, and may have other shapes.
        method = None if micro_batch.rows is None else micro_batch.parts.method_number
        batch_key = (micro_batch, method)
        self._turn = Turn(place, batch_key, config, may_keep_graph)

    @contextmanager
    def turn(self, place: int, config: PassConfig, is_recorded: bool) -> Iterator[None]:
        """Give an objective its turn on the batch that CUDA graphs are being made for."""
        self.begin_pass(place)
        self._turn = Turn(place, None, config, may_keep_graph=True, is_recorded=is_recorded)
        with self.earlier_weights_frozen(place, config):
            yield

    @contextmanager
    def earlier_weights_frozen(self, place: int, config: PassConfig) -> Iterator[None]:
        """Spare an objective the gradients of those before it, where autograd would compute them.

        Half-precision copies are made by one operation, so all of them get a gradient or none.
        """
        earlier = self._optimizers[:place] if HALF_WEIGHTS.name in config.paths else []
        weights = [weight for optimizer in earlier for weight in parameters_of(optimizer)]
        trained = [weight for weight in weights if weight.requires_grad]
        for weight in trained:
            weight.requires_grad = False
        try:
            yield
        finally:
            for weight in trained:
                weight.requires_grad = True

    def call_loss(self, loss_fn: _Function, model: nn.Module, batch: Any) -> Any:
        """Call a loss function, and serve the shared functions that it calls."""
        assert self._turn is not None
        with _serving(_LossCall(self, self._turn, model, batch)):
            return loss_fn(model, batch)

    def result_for(self, turn: Turn, function: _Function, model: nn.Module, batch: Any) -> Any:
        """Return the function's result, with a graph if the turn's objective needs one."""
        key = (function, turn.batch_key)
        own = self._optimizers[turn.place : turn.place + 1]
        result = self._results.get(key)
        if result is None or result.turn.place >= turn.place:
            result = self._compute(turn, function, model, batch)
            self._results[key] = result
            with_graph = result.with_graph
            is_needed_now = result.depends_on(own)
            if is_needed_now or not turn.may_keep_graph:
                result.with_graph = None
            return with_graph if is_needed_now else result.values

        if result.turn.config.numerics == turn.config.numerics:
            if not result.depends_on(own):
                return result.values
            with_graph = result.with_graph
            result.with_graph = None  # a backward pass uses it up
            has_old_weights = result.depends_on(self._optimizers[result.turn.place : turn.place])
            is_alike = replace(result.turn.config, scale=turn.config.scale) == turn.config
            if with_graph is not None and is_alike and not has_old_weights:
                return with_graph
        if result.rerun is None:
            raise NotRecordable("two of the losses train the weights behind a shared function")
        return result.rerun(functools.partial(function, model, batch))

    def _compute(self, turn: Turn, function: _Function, model: nn.Module, batch: Any) -> _Result:
        rerun = None if turn.is_recorded else Rerun(model, self._device)
        with_graph = function(model, batch)
        if rerun:
            rerun.end_first_run()
        values = trees.map_tensors(torch.Tensor.detach, with_graph)
        # A tensor in an object that cannot be looked into, such as a distribution, has a graph too.
        leaves = leaves_of(trees.tensors(with_graph)) if _is_transparent(with_graph) else None
        return _Result(turn, values, with_graph, leaves, rerun)


@dataclass
class _LossCall:
    """One call of a loss function, within which a shared function has one result."""

    results: SharedResults
    turn: Turn
    model: nn.Module
    batch: Any
    known: dict[_Function, Any] = field(default_factory=dict)

    def result_of(self, function: _Function, model: Any, batch: Any) -> Any:
        """Return what ``function(model, batch)`` gives in this step."""
        if model is not self.model or batch is not self.batch:
            name = getattr(function, "__name__", "function")
            raise UsageError(
                f"The shared function {name} must be called with the very model and batch that the "
                "loss function was given. Take their parts inside it."
            )
        if function not in self.known:
            # Another loss may need the graph, even if this one asks under ``no_grad``.
            with _serving(None), torch.enable_grad():
                self.known[function] = self.results.result_for(self.turn, function, model, batch)
        if not torch.is_grad_enabled():
            return trees.map_tensors(torch.Tensor.detach, self.known[function])
        return self.known[function]


_LOSS_CALL: ContextVar[_LossCall | None] = ContextVar("loss call", default=None)


@contextmanager
def _serving(loss_call: _LossCall | None) -> Iterator[None]:
    token = _LOSS_CALL.set(loss_call)
    try:
        yield
    finally:
        _LOSS_CALL.reset(token)


def _is_transparent(node: Any) -> bool:
    children = None if isinstance(node, Tensor) else trees.children(node)
    if children is None:
        return isinstance(node, Tensor | int | float | str | None)
    return all(_is_transparent(child) for child in children.values())
