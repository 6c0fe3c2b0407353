"""The precision in which a framework evaluates a model that halfstep trains."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from halfstep.integrations.backward import GuardedBackward
from halfstep.precision.formats import FP32, HALF_DTYPES, Numerics
from halfstep.precision.frozen import FrozenHalves
from halfstep.runtime import torch_compat, trees


def numerics_for(guard: GuardedBackward | None, asked_precision: str) -> Numerics:
    """Return half precision only if the user chose it. Before training there is no guard yet."""
    if guard is not None:
        return guard.evaluation_numerics
    return Numerics(asked_precision) if asked_precision in HALF_DTYPES else FP32


@contextmanager
def evaluating(model: nn.Module, numerics: Numerics) -> Iterator[None]:
    """Run the block's forward passes as training would. In fp32 that mostly changes nothing."""
    parameters = torch_compat.own_parameters(torch_compat.all_modules(model))
    with ExitStack() as stack:
        if any(parameter.dtype in trees.HALF_TYPES for parameter in parameters):
            # A tensor that is made in inference mode cannot stand in for a parameter's.
            had_gradients = torch.is_grad_enabled()
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(had_gradients))
            stack.enter_context(FrozenHalves(model).widened(numerics))
        if numerics.precision in HALF_DTYPES:
            device = parameters[0].device
            stack.enter_context(numerics.kernels(model, device))
            stack.enter_context(numerics.forward(device))
        yield
