"""Attention and recurrent layers as one kernel each way, as on a GPU.

Without CUDA's libraries, PyTorch would take them apart into many operators.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fake_gpu.operators import Dispatcher, has_kernel
from fake_gpu.tensors import Layout

aten = torch.ops.aten

_WHOLE_ON_CUDA = (aten.silu_backward.default, aten.mish_backward.default)
"""A build without CUDA would take these apart too, for want of a kernel."""


@contextmanager
def registered(dispatcher: Dispatcher) -> Iterator[None]:
    """Take the operators over below autocast, whose rules thus stay CUDA's own."""
    kernels = {"scaled_dot_product_attention": functools.partial(_attention, dispatcher)}
    for operator in (aten.lstm.input, aten.lstm.data, aten.gru.input, aten.gru.data):
        name = operator.name().removeprefix("aten::")
        kernels[name] = functools.partial(_recurrent_layer, dispatcher, operator)
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            library.impl(name, kernel, "AutogradCUDA")
        for operator in _WHOLE_ON_CUDA:
            if not has_kernel(operator, "CUDA"):  # the dispatcher takes it before this could run
                library.impl(operator, operator, "CUDA")
        yield


def _attention(
    dispatcher: Dispatcher,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    def attend(*inputs: Tensor) -> list[Tensor]:
        mask = inputs[3] if len(inputs) > 3 else None
        return [F.scaled_dot_product_attention(*inputs[:3], mask, *args, **kwargs)]

    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    inputs = [query, key, value]
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:  # which costs CUDA's kernels an operator too
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
        inputs.append(attn_mask)

    # The fused kernels write (batch, time, heads, width), so that joining the heads is a view.
    *batch, heads, time, _ = query.shape
    output = torch.empty(*batch, time, heads, value.shape[-1], dtype=query.dtype, device="meta")
    layouts = [Layout.of(output.transpose(-2, -3))]
    return _OneKernel.apply(dispatcher, "attention", attend, layouts, *inputs)[0]


def _recurrent_layer(dispatcher: Dispatcher, operator: Any, x: Tensor, *args: Any) -> Any:
    """Stand in for cuDNN's LSTM or GRU, on a padded or a packed sequence."""
    is_packed = operator._overloadname == "data"
    batch_sizes = args[:1] if is_packed else ()
    states, weights, *settings = args[len(batch_sizes) :]
    is_lstm = isinstance(states, list)
    states = states if is_lstm else [states]

    def run(x: Tensor, *rest: Tensor) -> Any:
        first_states = list(rest[: len(states)]) if is_lstm else rest[0]
        return operator(x, *batch_sizes, first_states, list(rest[len(states) :]), *settings)

    if torch.is_autocast_enabled("cuda"):  # cuDNN copies the weights into one block of fp16
        x = x.half()
        states = [state.half() for state in states]
        weights = [torch.empty_like(weight, dtype=x.dtype).copy_(weight) for weight in weights]
    is_bidirectional = settings[4]
    width = states[0].shape[-1] * (2 if is_bidirectional else 1)
    shapes = [(*x.shape[:-1], width), *(state.shape for state in states)]
    layouts = [Layout.of(torch.empty(shape, dtype=x.dtype, device="meta")) for shape in shapes]
    name = operator.overloadpacket.__name__
    return _OneKernel.apply(dispatcher, name, run, layouts, x, *states, *weights)


class _OneKernel(torch.autograd.Function):
    """Launches a differentiable function of CPU tensors. Its backward kernel calls it again."""

    @staticmethod
    def forward(
        ctx: Any,
        dispatcher: Dispatcher,
        name: str,
        function: Callable[..., Any],
        layouts: list[Layout],
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        """Give outputs of these layouts."""
        random_states = []  # so that the backward pass drops out what the forward pass did

        def compute(*values: Tensor) -> Any:
            random_states[:] = [torch.get_rng_state()]
            with torch.enable_grad():  # which picks the CPU kernel that the backward pass will
                return function(*_as_leaves(values))

        def differentiate(values: tuple[Tensor, ...], output_grads: tuple[Tensor, ...]) -> Any:
            leaves = _as_leaves(values)
            with torch.enable_grad(), torch.random.fork_rng(devices=[]):
                torch.set_rng_state(random_states[0])
                outputs = function(*leaves)
                return torch.autograd.grad(outputs, leaves, output_grads, allow_unused=True)

        ctx.launch = functools.partial(dispatcher.launch, f"{name}_backward", differentiate)
        ctx.save_for_backward(*inputs)
        outputs = tuple(dispatcher.allocate(layout) for layout in layouts)
        dispatcher.launch(name, compute, inputs, results=outputs, is_random=True)
        return outputs

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        """Give the gradient of each input."""
        inputs = ctx.saved_tensors
        grads = [torch.empty_like(x) for x in inputs]
        ctx.launch((inputs, output_grads), results=grads)
        return (None, None, None, None, *grads)


def _as_leaves(values: tuple[Tensor, ...]) -> list[Tensor]:
    """Widen to at least fp32, in which the real kernels accumulate too."""
    return [x.to(torch.promote_types(x.dtype, torch.float32)).requires_grad_() for x in values]
