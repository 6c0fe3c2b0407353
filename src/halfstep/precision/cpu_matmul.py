"""How a CPU computes matmuls and convolutions during a step.

The kernels here are registered with PyTorch's dispatcher, below autograd, for as long as a step
lasts. They serve the forward and backward pass of any model, and no other operation pays for them.
They pass other threads' calls on unchanged.

- Half-precision operands are widened, multiplied in fp32 and rounded once, as tensor cores do,
  unless the processor has instructions for the dtype. PyTorch's own fallback is far slower.
- For TF32, fp32 operands are first rounded to its 10-bit mantissa.
- On AMD processors with AVX-512, large fp32 matmuls go to oneDNN, in a half-precision step too.
  MKL, which PyTorch calls for them, leaves those instructions unused there. With AVX2 alone, MKL
  is the faster.
- With bf16 instructions, a large layer's bias is added inside its matmul, not in a pass before it.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.runtime import torch_compat
from halfstep.runtime.system.hardware import processor
from halfstep.runtime.torch_compat import DispatchKeys, Operator

aten = torch.ops.aten

MATMUL_OPERANDS: dict[Operator, tuple[int, ...]] = {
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
"""For each matmul operator, the positions of the operands that it multiplies. A bias is not one."""

_ONEDNN_OPERATORS = (aten.mm.default, aten.addmm.default)

# oneDNN compiles a kernel for each new shape, which only a large matmul earns back.
_ONEDNN_MIN_MULTIPLIES = 2**26
_ONEDNN_MIN_WEIGHT_ELEMENTS = 2**16

# The value of TF32's last mantissa bit, among the bits of an fp32 number, which has 13 more.
_TF32_LAST_BIT = 2**13


@dataclass(frozen=True)
class _MatmulRules:
    """Which operators get our kernel during a step, and what that does with them."""

    operators: Sequence[Operator]
    widened_dtype: torch.dtype | None
    """The half-precision dtype that is multiplied in fp32, for lack of instructions."""
    rounds_to_tf32: bool
    fp32_to_onednn: bool
    """Whether large fp32 matmuls go straight to oneDNN."""
    fuses_bias: bool
    """Whether large bf16 matmuls with a bias go straight to oneDNN."""


class _ThreadState(threading.local):
    rules: _MatmulRules | None = None
    """Inside a ``cpu_matmuls`` that has set them, another does nothing."""


_thread = _ThreadState()
_registering = threading.Lock()
_libraries: dict[Operator, torch.library.Library] = {}
_users: Counter[Operator] = Counter()
"""How many threads need each operator's kernel."""


@contextmanager
def cpu_matmuls(model: nn.Module, half: torch.dtype | None, tf32: bool) -> Iterator[None]:
    """Compute the matmuls inside the block as the module's docstring says."""
    rules = _choose_rules(model, half, tf32)
    if not rules.operators or _thread.rules or not torch_compat.CPU_MATMUL_KERNELS.check():
        yield
        return
    _thread.rules = rules
    try:
        _count_users(rules.operators, 1)
        yield
    finally:
        _thread.rules = None
        _count_users(rules.operators, -1)


def _count_users(operators: Sequence[Operator], change: int) -> None:
    """Register a kernel for its first user, and take it out after its last."""
    with _registering:
        for operator in operators:
            _users[operator] += change
            if not _users[operator]:
                torch_compat.unregister_kernels(_libraries.pop(operator))
            elif operator not in _libraries:
                library = _libraries[operator] = torch.library.Library("aten", "IMPL")
                kernel = partial(_kernel, operator)
                library.impl(operator, kernel, "BackendSelect", with_keyset=True)


def _choose_rules(model: nn.Module, half: torch.dtype | None, tf32: bool) -> _MatmulRules:
    """Choose by the processor and the model's size. No timing counts, so that runs repeat."""
    cpu = processor()
    suits_onednn = torch_compat.has_onednn_linear() and _has_large_weight(model)
    widened_dtype = None if half is None or cpu.has_matmul_instructions(half) else half
    is_emulated = widened_dtype is not None or tf32
    fp32_to_onednn = suits_onednn and cpu.has_slow_blas
    fuses_bias = suits_onednn and half == torch.bfloat16 and not is_emulated

    operators: list[Operator] = []
    if is_emulated:
        attention = [torch_compat.cpu_attention_forward(), torch_compat.cpu_attention_backward()]
        operators.extend(MATMUL_OPERANDS)
        operators.extend(operator for operator in attention if operator is not None)
    elif fp32_to_onednn:
        operators.extend(_ONEDNN_OPERATORS)
    elif fuses_bias:
        operators.append(aten.addmm.default)
    return _MatmulRules(
        operators=operators,
        widened_dtype=widened_dtype,
        rounds_to_tf32=tf32,
        fp32_to_onednn=fp32_to_onednn,
        fuses_bias=fuses_bias,
    )


def _has_large_weight(model: nn.Module) -> bool:
    return any(
        not nn.parameter.is_lazy(parameter) and parameter.numel() >= _ONEDNN_MIN_WEIGHT_ELEMENTS
        for parameter in model.parameters()
    )


def _kernel(operator: Operator, keys: DispatchKeys, *args: Any, **kwargs: Any) -> Any:
    """Run one call of a matmul or attention operator by this thread's rules."""
    keys = keys & torch_compat.keys_after_backend_select()  # so that it does not come back here
    rules = _thread.rules
    if rules is None or operator not in rules.operators:
        return operator.redispatch(keys, *args, **kwargs)
    if not all(x.is_cpu and x.layout == torch.strided for x in args if isinstance(x, Tensor)):
        return operator.redispatch(keys, *args, **kwargs)

    positions = MATMUL_OPERANDS.get(operator, ())
    half = rules.widened_dtype
    # Attention has no positions in the table. Its first argument tells its dtype.
    if half is not None and all(args[position].dtype == half for position in positions or (0,)):
        return _multiply_widened(rules, half, operator, keys, args, kwargs)

    operands = list(args)
    if rules.rounds_to_tf32:
        for position in positions:
            if operands[position].dtype == torch.float32:
                operands[position] = round_to_tf32(operands[position])
    return _multiply(rules, operator, keys, operands, kwargs)


def round_to_tf32(x: Tensor) -> Tensor:
    """Round an fp32 tensor to TF32's 10-bit mantissa, with ties away from zero."""
    # A NaN whose bits are all ones, as ``torch.maximum`` gives, would carry over into a zero.
    # So the copy has the plain NaN in its place.
    rounded = x.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=-torch.inf)
    bits = rounded.view(torch.int32)
    bits += _TF32_LAST_BIT // 2
    bits &= -_TF32_LAST_BIT  # clears the 13 bits below it
    return rounded


def _multiply_widened(
    rules: _MatmulRules,
    half: torch.dtype,
    operator: Operator,
    keys: DispatchKeys,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Run the operator in fp32 on arguments in ``half``, and round its results to ``half``."""

    def widen(x: Any) -> Any:
        return x.float() if isinstance(x, Tensor) and x.dtype == half else x

    wide_kwargs = {name: widen(value) for name, value in kwargs.items()}
    # The fp32 copies of the operands get no name, so that they are freed before the rounding.
    result = _multiply(rules, operator, keys, [widen(x) for x in args], wide_kwargs)
    if isinstance(result, Tensor):
        return result.to(half)
    if operator is torch_compat.cpu_attention_forward():
        output, log_sum_exp = result
        return output.to(half), log_sum_exp  # which stays in fp32
    return tuple(None if part is None else part.to(half) for part in result)


def _multiply(
    rules: _MatmulRules,
    operator: Operator,
    keys: DispatchKeys,
    args: list[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Hand the call to oneDNN if that pays, and otherwise to PyTorch's own kernel."""
    if operator in _ONEDNN_OPERATORS and not kwargs:
        left, right = args[-2:]
        bias = args[0] if operator is aten.addmm.default else None
        if _suits_onednn(rules, left, right, bias):
            return _onednn_matmul(left, right, bias)
    return operator.redispatch(keys, *args, **kwargs)


def _suits_onednn(rules: _MatmulRules, left: Tensor, right: Tensor, bias: Tensor | None) -> bool:
    if left.dtype == torch.float32:
        is_wanted = rules.fp32_to_onednn
    else:
        is_wanted = rules.fuses_bias and left.dtype == torch.bfloat16 and bias is not None
    if not (is_wanted and left.dtype == right.dtype and right.ndim == 2):
        return False
    if bias is not None and not (bias.shape == right.shape[1:] and bias.is_contiguous()):
        return False
    return left.numel() * right.shape[1] >= _ONEDNN_MIN_MULTIPLIES


def _onednn_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute ``left @ right + bias`` from ``(m, k)``, ``(k, n)`` and ``(n,)``."""
    # oneDNN takes its right operand in either layout, but copies a left one that is transposed.
    # Computing the transposed result copies the right one and the result instead.
    copied_instead = right.numel() + len(left) * right.shape[1]
    if bias is None and not left.is_contiguous() and copied_instead < left.numel():
        return _onednn_matmul(right.T.contiguous(), left.T).T.contiguous()
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return torch_compat.onednn_linear(left, weight, bias)
