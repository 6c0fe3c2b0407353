"""What a CUDA graph would bake in without a word, and how that is noticed.

A replay runs no Python. Whatever the recorded pass took from the host stays as it was then.
"""

import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from halfstep.precision import agreement
from halfstep.runtime import torch_compat, trees
from halfstep.runtime.cuda.capture import kernel_settings

_PLAIN_TYPES = frozenset({bool, int, float, str})
_MAX_LIST_ITEMS = 64
"""A longer list is data, and would take too long to look through at each step."""

PARTS_OF_LOSSES: WeakSet[Callable[..., object]] = WeakSet()
"""What ``shared`` has made. The variables of what they wrap count for a loss that names them."""


class NotRecordable(RuntimeError):
    """A pass cannot be a CUDA graph. The message says why."""


def model_settings(model: nn.Module, other_tensors: Sequence[Tensor]) -> Hashable:
    """Return what a graph depends on beside its inputs and the values of the model's tensors.

    That is the modules' plain attributes, such as ``training`` or a dropout rate, where the tensors
    lie, and which of them are trained. A change of any calls for another graph.
    """
    modules = torch_compat.all_modules(model)
    attributes = [value for module in modules for value in vars(module).values()]
    plain_attributes = tuple([value for value in attributes if type(value) in _PLAIN_TYPES])

    # An attribute that needs a gradient, like the weight under ``weight_norm``, is a result.
    tensors = [value for value in attributes if type(value) is Tensor and not value.requires_grad]
    tensors += torch_compat.own_parameters(modules)
    tensors += other_tensors
    for module in torch_compat.modules_with_buffers(modules):
        tensors += [x for x in torch_compat.own_buffers(module).values() if x is not None]
    addresses = tuple([tensor.data_ptr() for tensor in tensors])
    is_trained = tuple([tensor.requires_grad for tensor in tensors])
    return plain_attributes, addresses, is_trained, kernel_settings(), agreement.is_dropout_off()


def loss_settings(loss_fn: Callable[..., object]) -> Hashable:
    """Return the numbers and strings that a loss function can read beside its arguments.

    Those are its global and enclosed variables, what a ``partial`` or a method binds, and the
    entries and attributes of all these. An annealed weight is usually one of them.
    """
    values: list[object] = []
    for variable in _with_those_of_parts(_variables(loss_fn)):
        if isinstance(variable, dict):
            values += variable.values()
        elif isinstance(variable, list | tuple):
            values += variable[:_MAX_LIST_ITEMS]
        elif not isinstance(variable, ModuleType | type):
            values += [variable, *getattr(variable, "__dict__", {}).values()]
    return tuple([value for value in values if isinstance(value, int | float | str)])


def _variables(function: Callable[..., object]) -> list[object]:
    if isinstance(function, partial):
        return [*_variables(function.func), *function.args, *function.keywords.values()]
    if isinstance(function, MethodType):
        return [*_variables(function.__func__), function.__self__]
    if not isinstance(function, FunctionType):
        wrapped = getattr(function, "__wrapped__", None)
        return [function] if wrapped is None else _variables(wrapped)
    variables = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it has not been assigned yet
            variables.append(cell.cell_contents)
    return variables


def _with_those_of_parts(variables: list[object]) -> list[object]:
    parts = [one for one in variables if type(one) is FunctionType and one in PARTS_OF_LOSSES]
    return variables + [own for part in parts for own in _variables(vars(part)["__wrapped__"])]


@contextmanager
def refusing_host_randomness(device: torch.device) -> Iterator[None]:
    """Raise ``NotRecordable`` after a block that has drawn from one of the host's generators."""
    before = _host_generators(device)
    yield
    if _host_generators(device) != before:
        raise NotRecordable(
            "the loss draws random numbers on the host, which a graph would repeat for ever; "
            "draw them in fixed_shapes"
        )


@contextmanager
def refusing_draws_for_each_loss(device: torch.device) -> Iterator[None]:
    """Raise ``NotRecordable`` after a ``fixed_shapes`` that has drawn from any generator."""

    def generators() -> list[object]:
        on_device = [torch.cuda.get_rng_state(device).tolist()] if device.type == "cuda" else []
        return [*_host_generators(device), *on_device]

    before = generators()
    yield
    if generators() != before:
        raise NotRecordable(
            "fixed_shapes draws random numbers, so each loss would get other inputs; "
            "draw them in the loader, or on the GPU in the loss"
        )


def _host_generators(device: torch.device) -> list[object]:
    numpy_state: Any = np.random.get_state(legacy=False)["state"]
    states = [random.getstate(), numpy_state["key"].tobytes(), numpy_state["pos"]]
    if device.type != "cpu":
        states.append(torch.default_generator.get_state().tolist())
    return states


class RefusingHostValues(torch_compat.OperatorHook):
    """Raises ``NotRecordable`` at an operator that moves values between the device and the host."""

    def __init__(self) -> None:
        super().__init__(torch_compat.GRAPH_CHECKS)

    def on_operator(
        self, operator: torch_compat.Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Run the operator, and look at where its tensors are."""
        if torch_compat.is_read_as_a_number(operator) and not args[0].is_cpu:
            raise NotRecordable("the loss reads a value from the GPU, as .item() does")
        result = operator(*args, **kwargs)
        if torch_compat.is_cast(operator) or operator is torch.ops.aten.copy_.default:
            is_on_the_host = {tensor.is_cpu for tensor in trees.tensors((args, result))}
            if len(is_on_the_host) > 1:
                raise NotRecordable(
                    "the loss copies a tensor between the host and the GPU, "
                    "as PyTorch's ctc_loss does with its lengths"
                )
        return result
