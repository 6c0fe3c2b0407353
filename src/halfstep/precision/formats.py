"""The four precisions, and running code in one of them with some modules pinned to fp32."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from halfstep.precision.cpu_matmul import cpu_matmuls
from halfstep.precision.rehearsal import cuda_rules
from halfstep.runtime import trees
from halfstep.runtime.errors import UsageError, unknown
from halfstep.runtime.patching import callable_children, wrapped

PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}

TOP = ""
"""The pin for code outside every submodule: the loss function and the model's own ``forward``."""


def has_hardware(precision: str, device: torch.device) -> bool:
    """Whether a GPU has units for it. ``torch.cuda.is_bf16_supported`` would count emulation."""
    needed = {"fp32": (0, 0), "fp16": (5, 3), "tf32": (8, 0), "bf16": (8, 0)}[precision]
    return torch.cuda.get_device_capability(device) >= needed


def require(precision: str, device: torch.device) -> None:
    if precision not in ("auto", *PRECISIONS):
        raise unknown("precision", precision, ("auto", *PRECISIONS))
    if precision == "tf32" and device.type == "cuda" and not has_hardware(precision, device):
        raise UsageError("This GPU has no TF32. Use precision auto, or fp16.")
    if precision == "tf32" and device.type == "mps":
        raise UsageError("Apple's GPU has no TF32. Use precision auto.")


def needs_loss_scale(precision: str, model: nn.Module, device: torch.device) -> bool:
    """cuDNN's recurrent layers have run in fp16 under bf16 autocast, so they need one too."""
    if precision == "bf16" and device.type == "cuda":
        return any(isinstance(module, nn.RNNBase) for module in model.modules())
    return precision == "fp16"


@contextmanager
def cuda_tf32(enabled: bool) -> Iterator[None]:
    """Set TF32 for cuBLAS and for cuDNN, which uses it even in default "fp32".

    PyTorch 2.9 brought new flags, and raises on reading the old ones once the two disagree. Code
    inside a step may read the old ones, so those are used unless the caller has used the new.
    """
    cudnn, changes = torch.backends.cudnn, list[tuple[Any, str, Any, Any]]()
    for library in (torch.backends.cuda.matmul, cudnn):
        try:
            changes.append((library, "allow_tf32", library.allow_tf32, enabled))
        except RuntimeError:
            parts: list[Any] = [library]
            if library is cudnn:
                parts = [getattr(cudnn, operation) for operation in ("conv", "rnn")]
            mode = "tf32" if enabled else "ieee"
            changes += [(part, "fp32_precision", part.fp32_precision, mode) for part in parts]
    for owner, name, _, value in changes:
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, name, before, _ in changes:
            setattr(owner, name, before)


@dataclass(frozen=True)
class Numerics:
    """A precision, and the modules that are held in fp32 under it."""

    precision: str = "fp32"
    pins: frozenset[str] = frozenset()

    def _autocast(self, device: torch.device, enabled: bool) -> torch.autocast:
        # The weight cache would sum an unrolled cell's weight gradient in half precision.
        return torch.autocast(device.type, HALF.get(self.precision), enabled, cache_enabled=False)

    @contextmanager
    def kernels(self, model: nn.Module, device: torch.device) -> Iterator[None]:
        """What holds for the forward and the backward pass alike."""
        half = HALF.get(self.precision)
        with ExitStack() as stack:
            if device.type == "cuda":
                stack.enter_context(cuda_tf32(self.precision == "tf32"))
            elif device.type == "cpu":
                stack.enter_context(cpu_matmuls(model, half, self.precision == "tf32"))
                if half:
                    stack.enter_context(cuda_rules())
            if half and self.pins:
                stack.enter_context(wrapped(self._pin_wrappers(model, device)))
            yield

    def forward(self, device: torch.device) -> torch.autocast:
        """The autocast region for the loss function. It belongs inside ``kernels``."""
        return self._autocast(device, self.precision in HALF and TOP not in self.pins)

    def _pin_wrappers(
        self, model: nn.Module, device: torch.device
    ) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
        def in_fp32(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with self._autocast(device, False):
                return forward(*trees.widen(args), **trees.widen(kwargs))

        def in_half(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with self._autocast(device, True):
                return trees.widen(forward(*args, **kwargs))

        for name in sorted(self.pins - {TOP}):
            yield model.get_submodule(name), in_fp32
        if TOP in self.pins:
            for name, child in callable_children(model):
                if name not in self.pins:
                    yield child, in_half


FP32 = Numerics()


def describe_pin(name: str) -> str:
    return f"module '{name}'" if name != TOP else "the loss function and top-level forward"


def to_master_weights(model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Widen half-precision parameters and buffers in place, with their optimizer state."""
    narrow = [t for t in (*model.parameters(), *model.buffers()) if t.dtype in trees.HALF_TYPES]
    for tensor in narrow:
        tensor.grad = None
        tensor.data = tensor.data.float()
        if tensor in optimizer.state:
            optimizer.state[tensor] = trees.widen(optimizer.state[tensor])
    return len(narrow)


def flatten_recurrent_weights(model: nn.Module) -> None:
    """After a copy or a change of type, cuDNN would gather them at each call, with a warning."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
