"""What a model must be like for its passes to be replayed, whatever the framework."""

from typing import NoReturn

import torch
from torch import nn

from halfstep.precision import formats
from halfstep.runtime.errors import UsageError, unknown_name_error
from halfstep.runtime.system.console import say

COMMUNICATES = "it communicates during a pass, so one process cannot replay a pass that failed"
"""Why sharded training is refused."""

_DEVICE_TYPES = ("cpu", "cuda", "mps")


def refuse(what: str, reason: str, remedy: str) -> NoReturn:
    """Raise the error for a feature of a framework that halfstep cannot work with."""
    raise UsageError(f"halfstep does not work with {what}: {reason}. {remedy}")


def require_known_precision(precision: str | None) -> None:
    """Refuse a misspelt precision before the device is known. ``None`` leaves it open."""
    known = ("auto", *formats.PRECISIONS)
    if precision is not None and precision not in known:
        raise unknown_name_error("precision", str(precision), known)


def require_replayable(model: nn.Module, data_parallel: bool) -> None:
    """Refuse a model that is spread over devices, or that talks to other processes in a pass."""
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            reason = "halfstep averages the gradients itself"
            refuse(type(module).__name__, reason, "Pass the model without that wrapper.")
        if data_parallel and isinstance(module, nn.SyncBatchNorm):
            refuse("SyncBatchNorm", COMMUNICATES, "Use plain BatchNorm.")

    parameters = list(model.parameters())
    if any(hasattr(parameter, "device_mesh") for parameter in parameters):
        remedy = "Use plain data parallelism."
        refuse("sharded parameters (FSDP or tensor parallelism)", COMMUNICATES, remedy)
    devices = sorted({str(parameter.device) for parameter in parameters})
    if len(devices) > 1:
        reason = f"this one is on {', '.join(devices)}"
        refuse("a model on several devices", reason, "Load it without a device_map.")
    if parameters and parameters[0].device.type not in _DEVICE_TYPES:
        remedy = "Use a CPU, a CUDA GPU or Apple's GPU."
        refuse(f"the device {devices[0]}", "its passes cannot be replayed", remedy)


def widen_weights(model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
    """Turn trainable half-precision weights into fp32 master weights.

    It must come before a checkpoint is loaded, which would be rounded to the weights' dtype.
    """
    parameters = list(model.parameters())
    if not parameters:
        return
    count = formats.to_master_weights(model, optimizer or torch.optim.SGD(parameters))
    if count:
        say(f"halfstep: {count} tensors were in half precision and are now fp32 master weights.")
