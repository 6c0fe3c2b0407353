"""The forward and backward pass of one micro-batch, as a call that can be replaced."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from halfstep.engine.loss import Loss, LossFunction, NamedTerms, loss_and_terms
from halfstep.engine.step.buffers import BufferSnapshot
from halfstep.engine.step.forward_state import ForwardState
from halfstep.engine.step.half_weights import HALF_WEIGHTS, HalfWeights
from halfstep.engine.step.micro_batches import MicroBatch, Share
from halfstep.engine.step.overlap import Overlap
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.terms import DeviceTerms
from halfstep.precision.agreement import without_dropout
from halfstep.precision.formats import FP32, HALF_DTYPES
from halfstep.precision.frozen import FrozenHalves
from halfstep.runtime import fast_paths, seeding, torch_compat, trees
from halfstep.runtime.cuda import transfer
from halfstep.runtime.cuda.fixed_shapes import FIXED_SHAPES, FixedBatch, FixShapes
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import memory
from halfstep.runtime.timers import PhaseTimer


class LossSums:
    """The running sums of gradient accumulation. They are scalars that stay on the device."""

    total: Tensor
    count: Tensor
    divisor: Tensor
    """What each micro-batch's loss is divided by for its backward pass."""
    share: Share | None = None
    """What the next micro-batch counts for, if it is a part of one whose loss is a mean."""
    overlap: Overlap | None = None
    """What the next micro-batch sends its gradients through, if it is the last."""

    def __init__(self, micro_batch_count: int, loss_scale: float) -> None:
        self.loss_scale: float | Tensor = loss_scale
        self.micro_batch_count = micro_batch_count
        self.is_started = False
        self.terms: list[DeviceTerms] = []
        self.micro_batch: MicroBatch | None = None
        """The one that is added next."""

    def divisor_for(self, count: Tensor) -> Tensor:
        """Return the divisor, which the first micro-batch's count fixes for the whole pass.

        The true count is known only at the end, so this estimate stands in for it. That keeps the
        gradients at the size of a mean's, whatever the batch, as a loss scale needs.
        """
        if not self.is_started:
            self.divisor = torch.where(count > 0, count, 1) * self.micro_batch_count
            self.total = torch.zeros_like(count)
            self.count = torch.zeros_like(count)
            self.is_started = True
        return self.divisor

    def during_backward(self, loss: Tensor) -> AbstractContextManager[None]:
        """Return the context of the next micro-batch's backward pass."""
        if self.overlap is None:
            return nullcontext()
        return self.overlap.during_backward(loss, self.divisor, float(self.loss_scale))

    def add(self, total: Tensor, count: Tensor) -> None:
        """Add one micro-batch's loss and count, after ``divisor_for``."""
        self.total = self.total + total.detach()
        self.count = self.count + count


class ForwardBackward(Protocol):
    """Computes one micro-batch's loss and gradient.

    ``Runner`` has seeded the generators and entered the pass's environment. It catches whatever is
    raised, and may undo the call and repeat it. So a call must not wait for other processes.
    """

    @property
    def returns_sums(self) -> bool | None:
        """Whether the loss is a ``Loss``, whose batch may be split. ``None`` until it is known."""

    def __call__(self, batch: Any, config: PassConfig, sums: LossSums, timer: PhaseTimer) -> None:
        """Add the loss to ``sums``, and the gradient of the scaled loss to the ``.grad``s.

        The scaled loss is ``total / sums.divisor_for(count) * sums.loss_scale``. The batch is where
        the loader left it, and must not be changed.
        """


class EagerForwardBackward:
    """Calls the user's loss function under autocast, and then autograd."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        device: torch.device,
        fixed_shapes: FixShapes | None = None,
    ) -> None:
        self.model = model
        self.loss_fn = loss_fn
        self.plain_loss_fn = loss_fn
        """The same loss, without sharing any result with the step's other losses."""
        self.device = device
        self.fixed_shapes = fixed_shapes
        self.returns_sums: bool | None = None
        self.forward_state = ForwardState.of(model)
        self._frozen = FrozenHalves(model)
        self.backward: Callable[[Tensor], None] = torch.autograd.backward
        self.forward_guard: Callable[[], AbstractContextManager[None]] = nullcontext
        """Makes the context of each call of the loss function."""
        self._half_weights: dict[Hashable, HalfWeights] = {}

    def __call__(self, batch: Any, config: PassConfig, sums: LossSums, timer: PhaseTimer) -> None:
        with timer.device("transfer"):
            prepared = self.prepare(batch)
            inputs = prepared.inputs
            if self.has_fixed_shapes:
                inputs = transfer.send_contiguous(inputs, self.device)
        # Their gradients in this micro-batch are zeros, which are no reason to have one.
        without_gradient = [p for p in prepared.unused_parameters() if p.grad is None]
        sends_early = sums.overlap is not None and sums.overlap.needs_gradients_early
        half_weights = None if sends_early else self.half_weights_for(inputs, config)
        self.compute(inputs, config, sums, timer, half_weights)
        for parameter in without_gradient:
            parameter.grad = None

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether the pass in progress pads its batches to fixed shapes."""
        return self.fixed_shapes is not None and FIXED_SHAPES.is_on

    def copy_for_pass(self, batch: Any) -> Any:
        """Return a copy of the batch on the device, which the loss function may write to."""
        return transfer.send_batch(batch, self.device)

    def prepare(self, batch: Any) -> FixedBatch:
        """Send the batch to the device, and bring it to a fixed shape if that is on."""
        inputs = self.copy_for_pass(batch)
        if self.fixed_shapes is not None and FIXED_SHAPES.is_on:
            with torch.no_grad():
                inputs = self.fixed_shapes(self.model, inputs)
        return inputs if isinstance(inputs, FixedBatch) else FixedBatch(inputs)

    def compute(
        self,
        inputs: Any,
        config: PassConfig,
        sums: LossSums,
        timer: PhaseTimer,
        half_weights: HalfWeights | None,
        gradient_buffers: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        """Run forward and backward on inputs that are on the device. A CUDA graph records this."""
        with ExitStack() as stack:
            with timer.device("forward"):
                stack.enter_context(self._frozen.widened(config.numerics))
                if half_weights:
                    stack.enter_context(
                        half_weights.in_place_of_the_weights(gradient_buffers or {})
                    )
                total, count, terms = self._forward(inputs, config)
                if sums.share:
                    total = total * sums.share.factor
                    count = count * sums.share.examples
            with timer.device("backward"):
                divisor = sums.divisor_for(count)
                if total.requires_grad:
                    scaled = total / divisor * sums.loss_scale
                    with sums.during_backward(scaled):
                        self.backward(scaled)
                sums.add(total, count)
                if terms:
                    sums.terms.append(DeviceTerms.of(terms, count))

    def half_weights_for(self, inputs: Any, config: PassConfig) -> HalfWeights | None:
        """Return the weights that this pass can copy, or ``None`` if it is to copy none."""
        dtype = HALF_DTYPES.get(config.precision)
        # Without fixed shapes, what a pass uses may vary. The copies would then depend on which
        # batch came first, and a model that reads a weight's dtype would not resume bit for bit.
        must_repeat = torch.are_deterministic_algorithms_enabled() and self.fixed_shapes is None
        if dtype is None or must_repeat or not HALF_WEIGHTS.is_on:
            return None

        # A loop that made one turn on a small batch may make many on a larger one.
        size_class = trees.element_count(inputs).bit_length()
        eager_paths = config.paths - {GRAPHS.name, fast_paths.COMPILED.name}
        key = (config.numerics, eager_paths, self.model.training, size_class)
        if key not in self._half_weights:
            copies = trees.map_tensors(torch.clone, inputs)  # the loss may write to its batch
            with (
                fast_paths.enabled(eager_paths),
                self.undone(),
                self._frozen.widened(config.numerics),
            ):
                forward = partial(self._forward, copies, config)
                self._half_weights[key] = HalfWeights.find(self.model, dtype, forward)
        return self._half_weights[key]

    def steady_loss(self, batch: Any) -> float:
        """Compute the loss in fp32, without gradients, and if possible in eval mode.

        It leaves no trace.
        """
        try:
            return self._loss_without_gradients(batch, in_eval_mode=True)
        except Exception as error:
            if memory.is_out_of_memory(error):
                raise
        # A normaliser that has seen no batch yet may have no statistics for eval mode.
        return self._loss_without_gradients(batch, in_eval_mode=False)

    def _loss_without_gradients(self, batch: Any, in_eval_mode: bool) -> float:
        modules = self.model.modules() if in_eval_mode else ()
        modes = [(module, module.training) for module in modules]
        try:
            for module, _ in modes:
                module.training = False
            with (
                torch.no_grad(),
                without_dropout(self.model),
                FP32.kernels(self.model, self.device),
                self.undone(),
                self._frozen.widened(FP32),
            ):
                seeding.reseed(0, self.device)
                inputs = self.copy_for_pass(batch)
                loss, _ = loss_and_terms(self.plain_loss_fn(self.model, inputs))
                total, _ = self._total_and_count(loss)
                return total.item()
        finally:
            for module, was_training in modes:
                module.training = was_training

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Put the model's state and the random generators back after the block."""
        modules = torch_compat.all_modules(self.model)
        snapshot = BufferSnapshot(modules)
        watch = self.forward_state.watch(modules)
        try:
            with seeding.preserved(self.device):
                yield
        finally:
            watch.restore()
            snapshot.restore()

    def _forward(self, inputs: Any, config: PassConfig) -> tuple[Tensor, Tensor, NamedTerms]:
        with config.numerics.forward(self.device), self.forward_guard():
            loss, terms = loss_and_terms(self.loss_fn(self.model, inputs))
            return *self._total_and_count(loss), terms

    def _total_and_count(self, result: object) -> tuple[Tensor, Tensor]:
        """Turn what the loss function returned into two scalars of at least fp32."""
        self.returns_sums = isinstance(result, Loss)
        total, count = result if isinstance(result, Loss) else (result, 1)
        if not isinstance(total, Tensor) or total.numel() != 1:
            given = f"shape {tuple(total.shape)}" if isinstance(total, Tensor) else type(total)
            raise UsageError(
                f"The loss function must return a scalar tensor or Loss(total, count), not {given}."
                " Named terms go beside it, as in (loss, {'ctc': ctc})."
            )
        total = trees.widen(total).reshape(())
        if isinstance(count, Tensor):
            return total, count.detach().reshape(()).to(total)
        return total, total.new_full((), count)
