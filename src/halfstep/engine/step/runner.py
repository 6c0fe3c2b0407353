"""Forward and backward passes that can be repeated, in any precision, and undone."""

import math
import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from halfstep.engine.loss import Loss, LossFunction
from halfstep.engine.step.activation_checkpointing import recomputing
from halfstep.engine.step.buffers import BufferSnapshot
from halfstep.engine.step.micro_batches import MicroBatch, SplitRule
from halfstep.precision import formats, scaling
from halfstep.precision.formats import FP32, Numerics
from halfstep.precision.tracing import Tracer
from halfstep.runtime import fast_paths, seeding, trees
from halfstep.runtime.cuda import graphs, transfer
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import memory
from halfstep.runtime.timers import PhaseTimer


@dataclass(frozen=True)
class PassConfig:
    """Everything about how a pass is run that healing may change."""

    numerics: Numerics = FP32
    scale: float = scaling.INITIAL
    """Used only by a precision that needs it."""
    recompute: bool = False
    max_elements: int | None = None
    """The largest micro-batch that is thought to fit in memory, in tensor elements."""
    paths: frozenset[str] = frozenset()
    """The fast paths that are on."""

    def taking(self, *paths: str) -> "PassConfig":
        """With these fast paths and no others."""
        return replace(self, paths=frozenset(paths))

    def at(self, precision: str) -> "PassConfig":
        return replace(self, numerics=replace(self.numerics, precision=precision))

    def pinning(self, pins: frozenset[str]) -> "PassConfig":
        return replace(self, numerics=replace(self.numerics, pins=pins))


@dataclass
class Attempt:
    """One pass over some pieces. It leaves the gradient of ``total * factor`` in ``.grad``."""

    total: float = 0.0
    count: float = 0.0
    factor: float = 1.0
    norm: float = 0.0
    buffers_finite: bool = True
    error: Exception | None = None
    raised_on: MicroBatch | None = None
    too_big: MicroBatch | None = None
    """The piece that ran out of memory."""
    peak_bytes: int = 0

    @property
    def forward_ok(self) -> bool:
        ran = self.error is None and self.too_big is None
        return ran and self.buffers_finite and math.isfinite(self.total + self.count)

    @property
    def ok(self) -> bool:
        return self.forward_ok and math.isfinite(self.norm)

    @property
    def loss(self) -> float:
        return self.total / self.count if self.count and self.forward_ok else math.nan


@dataclass
class Runner:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss_fn: LossFunction
    split: SplitRule = "rows"
    memory_limit: int | None = None
    deterministic: bool = False
    returns_sums: bool | None = None
    """Whether the loss function returns ``Loss``. Not known before it has returned once."""
    can_recompute: bool = True
    _seed: int = 0
    _dirty: bool = False
    _modules: list[nn.Module] = field(default_factory=list)
    _snapshot: BufferSnapshot = field(default_factory=lambda: BufferSnapshot([]))
    _needs_scale: dict[str, bool] = field(default_factory=dict)
    _last: tuple[list[MicroBatch], PassConfig, Attempt] | None = None

    def __post_init__(self) -> None:
        if self.device.type == "cuda" and self.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if self.device.type == "cuda" and self.memory_limit:
            total = torch.cuda.get_device_properties(self.device).total_memory
            share = min(self.memory_limit / total, 1.0)
            torch.cuda.set_per_process_memory_fraction(share, self.device)

    @cached_property
    def device(self) -> torch.device:
        return next(self.model.parameters(), self.parameters()[0]).device

    @property
    def split_rule(self) -> SplitRule:
        return None if self.returns_sums is False else self.split

    def parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def signature(self) -> object:
        """What tells this model and loss from others, whatever its weights."""
        modules = [type(module).__qualname__ for module in self.model.modules()]
        weights = [(tuple(p.shape), p.requires_grad) for p in self.parameters()]
        return modules, weights, getattr(self.loss_fn, "__qualname__", "")

    def parameters_outside_model(self) -> list[Tensor]:
        """Those that only the optimizer knows, such as a loss module's."""
        own = set(self.model.parameters())
        return [p for p in self.parameters() if p not in own]

    def changing_buffers(self) -> list[Tensor]:
        """The buffers that are state, such as running means. The others are caches or constants."""
        return [
            buffer
            for module in self.model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
            if buffer.device == self.device and 0 not in buffer.stride()
        ]

    def gradients(self) -> list[Tensor]:
        """Dense views of the gradients that exist."""
        found = []
        for parameter in self.parameters():
            if (grad := parameter.grad) is not None:
                if grad.is_sparse:
                    parameter.grad = grad.coalesce()
                    grad = parameter.grad.values()
                found.append(grad)
        return found

    def mean_gradient(self, attempt: Attempt) -> list[Tensor | None]:
        """A copy of the gradient of the attempt's mean loss."""
        divisor = attempt.factor * (attempt.count or 1)
        return [None if p.grad is None else p.grad / divisor for p in self.parameters()]

    def weights_are_finite(self) -> bool:
        """Minus infinity passes, since a parameter may hold it on purpose, as a CRF's do."""
        floats = (p.detach() for p in self.parameters() if p.is_floating_point() and p.numel())
        return all(parameter.max().item() < math.inf for parameter in floats)

    def scale_of(self, choices: PassConfig) -> float | None:
        if (name := choices.numerics.precision) not in self._needs_scale:  # it walks the model
            self._needs_scale[name] = formats.needs_loss_scale(name, self.model, self.device)
        return choices.scale if self._needs_scale[name] else None

    @contextmanager
    def transaction(self, seed: int) -> Iterator[None]:
        """Passes inside leave no trace, unless ``commit`` is called."""
        self._seed, self._last = seed, None
        self._modules = list(self.model.modules())  # one walk: on a GPU the host sets the pace
        self._snapshot, self._dirty = BufferSnapshot(self._modules), False
        try:
            with seeding.preserved(self.device), torch.enable_grad():
                yield
        finally:
            if self._dirty:
                self.undo()
            self._snapshot, self._last = BufferSnapshot([]), None

    def commit(self) -> None:
        self._dirty = False

    def undo(self) -> None:
        self._last = None
        if self._dirty:
            self._snapshot.restore()
        own = (p for module in self._modules for p in module._parameters.values() if p is not None)
        for parameter in (*self.parameters(), *own):
            parameter.grad = None

    def attempt(
        self,
        pieces: Sequence[MicroBatch],
        choices: PassConfig,
        *,
        tracer: Tracer | None = None,
        timer: PhaseTimer | None = None,
        measure_memory: bool = False,
    ) -> Attempt:
        """Run the pieces from the state that the transaction began with. Failures are returned."""
        self.undo()
        self._dirty = True
        attempt, running = Attempt(), list[MicroBatch]()
        try:
            with self._environment(choices, tracer, attempt, measure_memory):
                sums = self._passes(pieces, choices, timer or PhaseTimer(seeding.CPU), running)
            if pieces:
                self._read(attempt, sums, self.scale_of(choices) or 1.0)
        except UsageError:
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the activations
            if memory.is_out_of_memory(error) and running:
                attempt.too_big = running[-1]
            else:
                attempt.error, attempt.raised_on = error, running[-1] if running else None
        if attempt.too_big and self.device.type == "cuda":
            graphs.release()
            torch.cuda.empty_cache()
        self._last = (list(pieces), choices, attempt)
        return attempt

    def last_if(self, pieces: list[MicroBatch], choices: PassConfig) -> Attempt | None:
        """The last attempt if it was this very one, since its gradient is still in place."""
        return self._last[2] if self._last and self._last[:2] == (pieces, choices) else None

    @contextmanager
    def _environment(
        self, choices: PassConfig, tracer: Tracer | None, attempt: Attempt, measure_memory: bool
    ) -> Iterator[None]:
        on_gpu = self.device.type == "cuda"
        with ExitStack() as stack:
            if self.deterministic and on_gpu:
                stack.enter_context(deterministic_kernels())
            stack.enter_context(choices.numerics.kernels(self.model, self.device))
            if tracer:
                stack.enter_context(tracer.following(self.model))
            if choices.paths:
                # Compiled code would not notice that a module inside it is pinned or followed.
                unfit = {fast_paths.COMPILED.name} if tracer or choices.numerics.pins else set()
                stack.enter_context(fast_paths.taking(choices.paths - unfit))
            if choices.recompute:
                stack.enter_context(recomputing(self.model, self.device))
            counter = None
            # Hold the room that the first update's state will take. On a CPU, the counter does.
            reserved = self.unborn_state_bytes() if on_gpu else 0
            _room = reserved and torch.empty(reserved, dtype=torch.uint8, device=self.device)
            if on_gpu and measure_memory:
                torch.cuda.reset_peak_memory_stats(self.device)
            elif not on_gpu and (self.memory_limit or measure_memory):
                counter = memory.LiveBytes(self.resident_bytes(), self.memory_limit)
                stack.enter_context(counter)
            yield
            if counter:
                attempt.peak_bytes = counter.peak
            elif measure_memory:
                attempt.peak_bytes = torch.cuda.max_memory_allocated(self.device)

    def resident_bytes(self) -> int:
        """Weights, buffers and optimizer state, including state that the first update will make."""
        held = (*self.model.parameters(), *self.model.buffers())
        state = trees.tensors(list(self.optimizer.state.values()))
        return memory.storage_bytes([*held, *state]) + self.unborn_state_bytes()

    def unborn_state_bytes(self) -> int:
        if self.optimizer.state:
            return 0
        copies = 2  # Adam's
        if isinstance(self.optimizer, torch.optim.SGD):
            copies = int(bool(self.optimizer.defaults["momentum"]))
        return copies * sum(p.nbytes for p in self.parameters() if p.requires_grad)

    def _passes(
        self,
        pieces: Sequence[MicroBatch],
        choices: PassConfig,
        timer: PhaseTimer,
        running: list[MicroBatch],
    ) -> list[Tensor]:
        """Returns the total, the count, and what the total was divided by for the backward pass.

        The true count is known only at the end, so the first piece's stands in for it. That keeps
        the gradients at the size of a mean's, whatever the batch, as a loss scale needs.
        """
        scale, sums = self.scale_of(choices) or 1.0, list[Tensor]()
        for piece in pieces:
            running.append(piece)
            seeding.reseed(seeding.derive(self._seed, *piece.key), self.device)
            with timer.device("transfer"):
                batch = transfer.send_batch(piece.batch, self.device)
            with timer.device("forward"), choices.numerics.forward(self.device):
                total, count = self._as_sum(self.loss_fn(self.model, batch))
            with timer.device("backward"):
                if not sums:
                    divisor = torch.where(count > 0, count, 1) * len(pieces)
                    sums = [torch.zeros_like(count), torch.zeros_like(count), divisor]
                if total.requires_grad:
                    (total / sums[2] * scale).backward()
                sums[:2] = sums[0] + total.detach(), sums[1] + count
        return sums

    def _as_sum(self, result: object) -> tuple[Tensor, Tensor]:
        self.returns_sums = isinstance(result, Loss)
        total, count = result if isinstance(result, Loss) else (result, 1)
        if not isinstance(total, Tensor) or total.numel() != 1:
            found = f"shape {tuple(total.shape)}" if isinstance(total, Tensor) else type(total)
            raise UsageError(
                f"The loss function must return a scalar tensor or Loss(total, count), not {found}."
            )
        total = trees.widen(total).reshape(())
        if isinstance(count, Tensor):
            return total, count.detach().reshape(()).to(total)
        return total, total.new_full((), count)

    def _read(self, attempt: Attempt, sums: list[Tensor], scale: float) -> None:
        """Fetch all that decides the step's fate from the device, in one synchronisation."""
        spoiled = self._snapshot.spoiled()
        norm = total_norm(self.gradients(), self.device)
        numbers = [*sums, norm, torch.zeros_like(norm) if spoiled is None else spoiled]
        values = torch.stack([number.to(self.device, sums[0].dtype) for number in numbers]).tolist()
        attempt.total, attempt.count, divisor, attempt.norm, more_bad_buffers = values
        attempt.factor, attempt.buffers_finite = scale / divisor, more_bad_buffers <= 0


@torch.no_grad()
def total_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros((), device=device)
    norms = [n if n.device == device else n.to(device) for n in torch._foreach_norm(list(tensors))]
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms))
    return total


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        torch.backends.cudnn.benchmark = before[1]
