"""How a CPU computes matrix products and convolutions during a step.

The kernels here are registered with PyTorch's dispatcher, below autograd, for as long as a step
lasts. They serve the forward and backward pass of any model, and no other operation pays for them.

- Half-precision operands are widened, multiplied in fp32 and rounded once, as tensor cores do,
  unless the processor has instructions for the type. PyTorch's own fallback is far slower.
- For TF32, fp32 operands are first rounded to its 10-bit mantissa.
- On AMD processors, large fp32 products go to oneDNN. MKL, which PyTorch calls for them, is a
  little slower there with AVX2, and leaves AVX-512 unused.
- With bf16 instructions, a large layer's bias is added inside its product, not in a pass before it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.runtime.system.hardware import processor

aten = torch.ops.aten

# Each product, with the positions of the operands that are multiplied (a bias is only added).
PRODUCTS = {
    aten.mm.default: (0, 1),
    aten.addmm.default: (1, 2),
    aten.bmm.default: (0, 1),
    aten.baddbmm.default: (1, 2),
    aten.addbmm.default: (1, 2),
    aten.mv.default: (0, 1),
    aten.addmv.default: (1, 2),
    aten.convolution.default: (0, 1),
    aten.convolution_backward.default: (0, 1, 2),
}
_ATTENTION = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
)
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

# oneDNN compiles a kernel for each new shape, which only a large product earns back.
_ONEDNN_MIN_MULTIPLIES = 1 << 26
_ONEDNN_MIN_WEIGHT = 1 << 16


@dataclass(frozen=True)
class Arithmetic:
    widen: torch.dtype | None
    tf32: bool
    onednn: torch.dtype | None
    """The type whose large products go straight to oneDNN."""
    onednn_transposed: bool
    """Whether oneDNN gains enough to pay for copying a transposed operand."""


def round_to_tf32(x: Tensor) -> Tensor:
    return (x.view(torch.int32) + 0x1000).bitwise_and_(-0x2000).view(torch.float32)


def _multiply(rules: Arithmetic, op: Any, keys: Any, args: list[Any], kwargs: Any) -> Any:
    if rules.onednn and op in (aten.mm.default, aten.addmm.default) and not kwargs:
        *bias, left, right = args
        suits = left.dtype == right.dtype == rules.onednn and left.is_cpu and right.ndim == 2
        suits = suits and all(b.shape == right.shape[1:] and b.is_contiguous() for b in bias)
        suits = suits and (rules.onednn_transposed or left.is_contiguous())
        if suits and left.numel() * right.shape[1] >= _ONEDNN_MIN_MULTIPLIES:
            return _onednn_product(left, right, *bias)
    return op.redispatch(keys & _BELOW, *args, **kwargs)


def _onednn_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    # It takes its right operand in either layout, but copies a left one that is transposed.
    if bias is None and not left.is_contiguous() and right.numel() < left.numel():
        return _onednn_product(right.T.contiguous(), left.T).T.contiguous()
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, weight, bias, "none", [], "")
    return product


def _kernel(rules: Arithmetic, op: Any, keys: Any, *given: Any, **kwargs: Any) -> Any:
    args, operands = list(given), PRODUCTS.get(op, ())
    ordinary = all(x.is_cpu and x.layout == torch.strided for x in args if isinstance(x, Tensor))
    if not ordinary:
        return op.redispatch(keys & _BELOW, *args, **kwargs)
    half = rules.widen
    if half is not None and all(args[i].dtype == half for i in operands or (0,)):

        def widen(x: Any) -> Any:
            return x.float() if isinstance(x, Tensor) and x.dtype == half else x

        named = {key: widen(value) for key, value in kwargs.items()}
        result = _multiply(rules, op, keys, list(map(widen, args)), named)
        if op is _ATTENTION[0]:
            return result[0].to(half), result[1]  # the log-sum-exp stays in fp32
        if isinstance(result, Tensor):
            return result.to(half)
        return tuple(None if part is None else part.to(half) for part in result)
    if rules.tf32:
        for i in operands:
            if args[i].dtype == torch.float32:
                args[i] = round_to_tf32(args[i])
    return _multiply(rules, op, keys, args, kwargs)


_active: list[Arithmetic] = []


@contextmanager
def cpu_matmuls(model: nn.Module, half: torch.dtype | None, tf32: bool) -> Iterator[None]:
    """Compute products as the module's docstring says. The choice rests on no timing."""
    cpu = processor()
    is_large = hasattr(torch.ops.mkldnn, "_linear_pointwise") and any(
        not nn.parameter.is_lazy(p) and p.numel() >= _ONEDNN_MIN_WEIGHT for p in model.parameters()
    )
    widen = None if half is None or cpu.multiplies(half) else half
    onednn = torch.float32 if is_large and "AMD" in cpu.name else None
    if widen or tf32:
        ops = [*PRODUCTS, *_ATTENTION]
    elif half is None:
        ops = [aten.mm.default, aten.addmm.default] if onednn else []
    else:
        onednn = half
        ops = [aten.addmm.default] if is_large and half == torch.bfloat16 else []
    rules = Arithmetic(widen, tf32, onednn, "avx512f" in cpu.flags)
    if not ops or _active:
        yield
        return
    library = torch.library.Library("aten", "IMPL")
    _active.append(rules)
    try:
        for op in ops:
            kernel: Callable[..., Any] = partial(_kernel, rules, op)
            library.impl(op, kernel, "BackendSelect", with_keyset=True)
        yield
    finally:
        _active.pop()
        library._destroy()
