"""A forward and backward pass between buffers at fixed addresses: what a CUDA graph records."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.engine.step.forward_backward import EagerForwardBackward, LossSums
from halfstep.engine.step.graph_checks import NotRecordable
from halfstep.engine.step.half_weights import HalfWeights
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.terms import DeviceTerms
from halfstep.runtime import seeding, torch_compat, trees
from halfstep.runtime.cuda.transfer import copy_together
from halfstep.runtime.timers import PhaseTimer

MAX_TERMS = 256


class SumsOnDevice(LossSums):
    """``LossSums`` for a graph: it reads its settings from a tensor, and adds to one in place."""

    def __init__(self, settings: Tensor, sums: Tensor) -> None:
        """Take the tensor that ``settings_of`` makes, and one of total, count and divisor."""
        self.loss_scale, self._micro_batch_count, self._is_started = settings.unbind()
        self._sums = sums
        self.terms = []

    @staticmethod
    def settings_of(sums: LossSums) -> Tensor:
        """Return what a graph must know of the accumulation, as one of its inputs."""
        settings = [sums.loss_scale, sums.micro_batch_count, sums.is_started]
        return torch.tensor(settings, dtype=torch.float32, device="cpu")

    def divisor_for(self, count: Tensor) -> Tensor:
        """Return the divisor that the first micro-batch has fixed, or fix it."""
        own_divisor = torch.where(count > 0, count, 1) * self._micro_batch_count
        zero = torch.zeros_like(count)
        at_the_start = torch.stack([zero, zero, own_divisor])
        self._sums.copy_(torch.where(self._is_started > 0, self._sums, at_the_start))
        return self._sums[2].to(count.dtype, copy=True)

    def add(self, total: Tensor, count: Tensor) -> None:
        """Add one micro-batch's loss and count."""
        self._sums[:2].add_(torch.stack([total.detach(), count]))


class Results:
    """The memory in which all graphs leave their results."""

    def __init__(self, device: torch.device, gradients: dict[Tensor, Tensor]) -> None:
        self.sums = torch.zeros(3, dtype=torch.float32, device=device)
        self.terms = torch.zeros(2 * MAX_TERMS, dtype=torch.float32, device=device)
        self.gradients = gradients

    def make_room_for(self, parameters: list[Tensor]) -> None:
        """Allocate a gradient buffer for each trained parameter that has none."""
        for parameter in parameters:
            if parameter.requires_grad and parameter not in self.gradients:
                self.gradients[parameter] = torch.zeros_like(parameter)


@dataclass(kw_only=True)
class FixedPass:
    """One shape's pass, from fixed input buffers to the fixed buffers of the results."""

    eager: EagerForwardBackward
    parameters: list[Tensor]
    config: PassConfig
    batch: Any
    settings: Tensor
    """Holds what ``SumsOnDevice.settings_of`` gives."""
    half_weights: HalfWeights | None
    results: Results
    accumulates: bool
    """Whether it adds to the gradient buffers, as one of several micro-batches must."""
    shares_batch: bool = False
    """Whether other passes read the same batch. The loss, which may write to it, gets a copy."""
    with_gradient: list[Tensor] = field(default_factory=list)
    """The parameters that it gives a gradient, once it has run."""
    terms: DeviceTerms | None = None
    """Where it leaves the loss's named terms, once it has run. The next pass overwrites them."""

    def warm_up(self) -> None:
        """Run the same kernels, and leave no trace."""
        with self.eager.undone():
            self.compute_and_discard()

    def compute_and_discard(self) -> None:
        """Run forward and backward, and store no result."""
        with self._without_gradients():
            self._compute(self.results.sums.clone(), gradient_buffers={})

    def run(self) -> None:
        """Run forward and backward, and store the results."""
        # Only its own. A later pass may reach this one's half-precision copies through a shared
        # result, and the same weights through its own copies. Both would widen into one buffer.
        all_buffers = self.results.gradients
        buffers = {p: all_buffers[p] for p in self.parameters if p in all_buffers}
        with self._without_gradients():
            terms = self._compute(self.results.sums, {} if self.accumulates else buffers)
            gradients = {p: p.grad for p in self.parameters if p.grad is not None}
        if any(gradient.is_sparse for gradient in gradients.values()):
            raise NotRecordable("the model has sparse gradients")
        self.with_gradient = list(gradients)
        if terms:
            self._store(terms)

        if self.accumulates and gradients:
            torch_compat.foreach_add_([buffers[p] for p in gradients], list(gradients.values()))
            return
        # Those of the half-precision weights have been widened straight into their buffers.
        elsewhere = [p for p, gradient in gradients.items() if not gradient.is_set_to(buffers[p])]
        copy_together([buffers[p] for p in elsewhere], [gradients[p] for p in elsewhere])

    def hand_over(self, sums: LossSums) -> None:
        """Give ``sums`` the loss and the terms of the pass that has just been queued."""
        sums.total, sums.count, sums.divisor = self.results.sums.unbind()
        sums.is_started = True
        if self.terms:
            numbers = self.terms.numbers.clone() if self.accumulates else self.terms.numbers
            sums.terms.append(self.terms._replace(numbers=numbers))

    def _store(self, terms: DeviceTerms) -> None:
        if len(terms.is_mean) > MAX_TERMS:
            raise NotRecordable(f"the loss has more than {MAX_TERMS} named terms")
        buffer = self.results.terms[: len(terms.numbers)]
        self.terms = terms._replace(numbers=buffer.copy_(terms.numbers))

    def _compute(self, sums: Tensor, gradient_buffers: dict[Tensor, Tensor]) -> DeviceTerms | None:
        on_device = SumsOnDevice(self.settings, sums)
        batch = trees.map_tensors(torch.clone, self.batch) if self.shares_batch else self.batch
        self.eager.compute(
            batch,
            self.config,
            on_device,
            PhaseTimer(seeding.CPU),  # which puts no events into the graph
            self.half_weights,
            gradient_buffers,
        )
        return next(iter(on_device.terms), None)

    @contextmanager
    def _without_gradients(self) -> Iterator[None]:
        """Set the gradients of earlier micro-batches aside, so that autograd starts afresh."""
        parameters = [*self.parameters, *self.eager.model.parameters()]
        earlier = {parameter: parameter.grad for parameter in parameters}
        for parameter in earlier:
            parameter.grad = None
        _detach_kept_results(self.eager.model)
        try:
            yield
        finally:
            _detach_kept_results(self.eager.model)
            for parameter, gradient in earlier.items():
                parameter.grad = gradient


def _detach_kept_results(model: nn.Module) -> None:
    """Cut the history of results that modules keep, as ``nn.utils.weight_norm`` does its weight.

    It would hold the parameters' gradients to the stream of that pass, which a capture cannot use.
    """
    for module in model.modules():
        attributes = vars(module)
        for name, value in attributes.items():
            if isinstance(value, Tensor) and value.grad_fn is not None:
                attributes[name] = value.detach().requires_grad_()
