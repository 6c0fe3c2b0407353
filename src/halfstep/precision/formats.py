"""The four precisions, and running code in one of them with some modules pinned to fp32.

A pinned module is one that runs in fp32 while the rest of the model runs in mixed precision.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from halfstep.precision.cpu_matmul import cpu_matmuls
from halfstep.precision.rehearsal import cuda_rules
from halfstep.runtime import torch_compat, trees
from halfstep.runtime.errors import UsageError, unknown_name_error
from halfstep.runtime.patching import callable_children, wrapping_forwards
from halfstep.runtime.row_shards import is_sharded
from halfstep.runtime.system.hardware import processor
from halfstep.runtime.tf32 import cpu_may_round, cuda_tf32

PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
"""The dtype to which autocast lowers matmuls, for each precision that uses it."""

TOP_LEVEL = ""
"""The pin for code outside every submodule: the loss function and the model's own ``forward``."""

_MIN_COMPUTE_CAPABILITY = {"fp32": (0, 0), "fp16": (5, 3), "tf32": (8, 0), "bf16": (8, 0)}


def has_hardware(precision: str, device: torch.device) -> bool:
    """Return whether a CUDA GPU has units for the precision."""
    # torch.cuda.is_bf16_supported would count emulation.
    return torch.cuda.get_device_capability(device) >= _MIN_COMPUTE_CAPABILITY[precision]


def require(precision: str, device: torch.device) -> None:
    """Refuse a precision that does not exist, or that the device cannot run."""
    if precision not in ("auto", *PRECISIONS):
        raise unknown_name_error("precision", precision, ("auto", *PRECISIONS))
    if precision == "tf32" and device.type == "cuda" and not has_hardware(precision, device):
        raise UsageError("This GPU has no TF32. Use precision auto, or fp16.")
    if precision == "tf32" and device.type == "mps":
        raise UsageError("Apple's GPU has no TF32. Use precision auto.")
    if device.type == "cpu" and cpu_must_emulate(precision):
        torch_compat.REHEARSAL.require("Use precision auto or fp32")


def cpu_must_emulate(precision: str) -> bool:
    """Return whether this processor lacks the instructions for a precision."""
    if precision in HALF_DTYPES:
        return not processor().has_matmul_instructions(HALF_DTYPES[precision])
    return precision == "tf32"


def needs_loss_scale(precision: str, model: nn.Module, device: torch.device) -> bool:
    """Return whether some gradients pass through fp16, so that the loss must be scaled."""
    if precision == "bf16" and device.type == "cuda":
        # cuDNN's recurrent layers have run in fp16 under bf16 autocast.
        return any(isinstance(module, nn.RNNBase) for module in model.modules())
    return precision == "fp16"


@contextmanager
def strict_fp32(device: torch.device) -> Iterator[None]:
    """Turn autocast and TF32 off inside the block, for features that are computed in a pass."""
    with cuda_tf32(False), torch.autocast(device.type, enabled=False):
        yield


@dataclass(frozen=True)
class Numerics:
    """A precision, and the names of the modules that are pinned to fp32 under it."""

    precision: str = "fp32"
    pins: frozenset[str] = frozenset()

    @contextmanager
    def kernels(self, model: nn.Module, device: torch.device) -> Iterator[None]:
        """Select the kernels and apply the pins, for the forward and the backward pass alike."""
        half = HALF_DTYPES.get(self.precision)
        tf32 = self.precision == "tf32"
        with ExitStack() as stack:
            if device.type == "cuda":
                stack.enter_context(cuda_tf32(tf32))
            elif device.type == "cpu":
                if cpu_may_round():
                    stack.enter_context(cuda_tf32(False))
                stack.enter_context(cpu_matmuls(model, half, tf32))
                if half is not None:
                    stack.enter_context(cuda_rules())
            if half is not None and self.pins:
                stack.enter_context(wrapping_forwards(self._pin_wrappers(model, device)))
            yield

    def forward(self, device: torch.device) -> torch.autocast:
        """Return the autocast region for the loss function. It belongs inside ``kernels``."""
        return self._autocast(
            device, enabled=self.precision in HALF_DTYPES and TOP_LEVEL not in self.pins
        )

    def _autocast(self, device: torch.device, enabled: bool) -> torch.autocast:
        return torch.autocast(
            device.type,
            dtype=HALF_DTYPES.get(self.precision),
            enabled=enabled,
            # The weight cache would sum an unrolled cell's weight gradient in half precision.
            cache_enabled=False,
        )

    def _pin_wrappers(
        self, model: nn.Module, device: torch.device
    ) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
        """Yield each module at which the precision changes, with a wrapper for its ``forward``."""

        def in_fp32(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with self._autocast(device, enabled=False):
                return forward(*trees.widen(args), **trees.widen(kwargs))

        def in_half(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with self._autocast(device, enabled=True):
                return trees.widen(forward(*args, **kwargs))

        for name in sorted(self.pins - {TOP_LEVEL}):
            yield model.get_submodule(name), in_fp32
        if TOP_LEVEL in self.pins:
            # Autocast is off at the top, so each child that is not pinned turns it on again.
            for name, child in callable_children(model):
                if name not in self.pins:
                    yield child, in_half


FP32 = Numerics()


def describe_pin(name: str) -> str:
    """Name a pin as messages do."""
    if name == TOP_LEVEL:
        return "the loss function and top-level forward"
    return f"module '{name}'"


def to_master_weights(model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Cast half-precision parameters and buffers to fp32 in place, with their optimizer state.

    Frozen parameters stay as they are, and so do the buffers of a module that has no others.
    Returns how many were cast.
    """
    tensors: dict[torch.Tensor, None] = {}
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        trained = [parameter for parameter in own if parameter.requires_grad]
        tensors |= dict.fromkeys(trained)
        is_frozen_half = own and not trained and own[0].dtype in trees.HALF_TYPES
        if not is_frozen_half:
            tensors |= dict.fromkeys(module.buffers(recurse=False))
    half_tensors = [tensor for tensor in tensors if tensor.dtype in trees.HALF_TYPES]
    for tensor in half_tensors:
        tensor.grad = None
        tensor.data = tensor.data.float()
        if tensor in getattr(optimizer, "state", ()):
            optimizer.state[tensor] = trees.widen(optimizer.state[tensor])
    return len(half_tensors)


def flatten_recurrent_weights(model: nn.Module) -> None:
    """Put the weights of each recurrent layer into one block of memory, as cuDNN wants them.

    After a copy or a change of dtype, cuDNN would otherwise gather them at each call, and warn.
    """
    for module in model.modules():
        if isinstance(module, nn.RNNBase) and not any(map(is_sharded, module.parameters())):
            module.flatten_parameters()
