"""The engine's passes, made to compute what a framework's own forward and backward pass would."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.engine.loss import LossFunction
from halfstep.engine.step.attempt import Attempt
from halfstep.engine.step.forward_backward import EagerForwardBackward
from halfstep.engine.step.micro_batches import MicroBatch, SplitRule
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.engine.step.trainable import Trainable
from halfstep.precision.formats import Numerics
from halfstep.runtime import torch_compat, trees
from halfstep.runtime.seeding import RandomState


class FrameworkRunner(Runner):
    """Draws from the global generators as they stand, and rewinds them for each replay."""

    trainable: "AllTrainable"
    can_declare_sums = False

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        split: SplitRule,
        memory_limit: int | None,
    ) -> None:
        super().__init__(model, optimizer, self._current_loss, split, memory_limit)
        self.trainable = AllTrainable(model, optimizer)
        self.eager = _InPlaceForwardBackward(model, self._current_loss, self.device)
        self.forward_backward = self.eager
        self.loss_fn: LossFunction | None = None
        """The loss of the micro-batch in progress."""
        self._random_before = RandomState(self.device)
        self._random_after: RandomState | None = None

    def _current_loss(self, model: nn.Module, batch: Any) -> Any:
        assert self.loss_fn is not None
        return self.loss_fn(model, batch)

    @contextmanager
    def transaction(self, seed: int) -> Iterator[None]:
        """Open a region whose passes leave no trace. A committed one advances the generators."""
        self._random_before = RandomState(self.device)
        self._random_after = None
        with super().transaction(seed):
            yield
        if self._random_after is not None:
            self._random_after.restore()

    def commit(self) -> None:
        """Keep what the last pass did to the buffers and the generators."""
        super().commit()
        self._random_after = RandomState(self.device)

    def undo(self) -> None:
        """Drop all gradients, and put the buffers and the generators back."""
        super().undo()
        self._random_before.restore()

    def seed_generators(self, micro_batch: MicroBatch) -> None:
        """Do nothing: the framework has seeded them."""

    def attempt(
        self, micro_batches: Sequence[MicroBatch], config: PassConfig, **options: Any
    ) -> Attempt:
        """Run a pass. In fp32 it uses the kernels that the framework would."""
        if config.precision == "fp32":
            config = replace(config, numerics=_UntouchedFp32(pins=config.pins))
        with ExitStack() as stack:
            if config.pins or config.recompute or options.get("tracer"):
                # A model that the user compiled would not notice the wrappers on its modules.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            return super().attempt(micro_batches, config, **options)

    def reusable_attempt(self, micro_batches: list[MicroBatch], config: PassConfig) -> None:
        """Reuse none, so that the loss function's last calls are always those that count."""


@dataclass
class AllTrainable(Trainable):
    """Covers the model's parameters, not only the optimizer's: a framework clips them all."""

    _parameters: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.refresh()

    def refresh(self) -> None:
        """Look for the parameters again, as a callback may have added some."""
        in_model = torch_compat.own_parameters(torch_compat.all_modules(self.model))
        distinct = {id(parameter): parameter for parameter in (*in_model, *super().parameters())}
        self._parameters = list(distinct.values())

    def parameters(self) -> list[Tensor]:
        """Return the parameters as of the last ``refresh``."""
        return self._parameters


@dataclass(frozen=True)
class _UntouchedFp32(Numerics):
    """fp32 with PyTorch's own matmuls and the user's TF32 settings. Ours round differently."""

    @contextmanager
    def kernels(self, model: nn.Module, device: torch.device) -> Iterator[None]:
        yield


class _InPlaceForwardBackward(EagerForwardBackward):
    """Leaves the batch on the devices where the framework put it, and the weights in the model."""

    def copy_for_pass(self, batch: Any) -> Any:
        return trees.map_tensors(torch.clone, trees.widen(batch))

    def half_weights_for(self, inputs: Any, config: PassConfig) -> None:
        return None
