"""Rehearsal: CUDA's autocast rules on a CPU, so that a run meets the overflows that a GPU would.

CPU autocast already lowers the same matmuls as CUDA's. It differs in leaving softmax, the norms
and the like in half precision, and recurrent cells in fp32. The missing rules are registered at the
dispatcher's autocast key, so they also reach operations inside PyTorch's own composite functions,
and ``torch.autocast("cpu", enabled=False)`` turns them off as it does the others. Outside a
rehearsal, and in other threads, they pass every call through unchanged.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep.precision.autocast_for_cuda import cuda_autocast_on_cpu
from halfstep.runtime import cpu_compilation, torch_compat
from halfstep.runtime.torch_compat import DispatchKeys, Operator

# The ATen operators of each rule, as "name" or "name.overload".
_FP32_OPERATORS = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm group_norm
    frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity dist pdist renorm logsumexp
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d rms_norm
    softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList norm.Scalar norm.ScalarOpt_dim
"""
_HALF_OPERATORS = "mv addmv addr einsum linalg_multi_dot chain_matmul convolution"
_WIDEST_OPERATORS = "addcdiv addcmul atan2 bilinear cross dot vdot tensordot scatter_add index_put"
_RECURRENT_OPERATORS = """
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell lstm.input lstm.data gru.input gru.data
    rnn_tanh.input rnn_tanh.data rnn_relu.input rnn_relu.data
"""

Rule = Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]
"""Casts the arguments as CUDA's autocast would, and runs the operator."""


@contextmanager
def cuda_rules() -> Iterator[None]:
    """Make CPU autocast follow CUDA's rules, and obey a model's autocast regions for "cuda"."""
    if not torch_compat.REHEARSAL.check():
        yield
        return
    _register_rules()
    _thread.rehearsals.append(_Rehearsal())
    # The compiler saves and restores CUDA's autocast, and would mistake the CPU's for it.
    redirection = nullcontext() if cpu_compilation.is_active() else cuda_autocast_on_cpu()
    try:
        with redirection:
            yield
    finally:
        _thread.rehearsals.pop()


class _RoundedWeight(NamedTuple):
    """A weight and its rounded copy. Holding the weight keeps its ``id`` from being reused."""

    weight: Tensor
    rounded: Tensor


class _Rehearsal:
    """The state of one rehearsed pass: the weights that its recurrent operators have rounded."""

    def __init__(self) -> None:
        self._rounded_weights: dict[tuple[int, int, bool], _RoundedWeight] = {}

    def round_to(self, half: torch.dtype, x: Tensor) -> Tensor:
        """Return ``x`` rounded to ``half``, in fp32.

        A parameter is rounded once in a pass. All steps of an unrolled cell then share that fp32
        copy, so their gradients add up in fp32.
        """
        version = torch_compat.tensor_version(x) if isinstance(x, nn.Parameter) else None
        if version is None:
            return x.to(half).float()
        key = (id(x), version, torch.is_grad_enabled())
        if key not in self._rounded_weights:
            self._rounded_weights[key] = _RoundedWeight(weight=x, rounded=x.to(half).float())
        return self._rounded_weights[key].rounded


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.rehearsals: list[_Rehearsal] = []
        """Those in progress, innermost last."""


_thread = _ThreadState()


@functools.cache
def _register_rules() -> torch.library.Library:
    """Register each rule that CPU autocast lacks. The cache keeps the library, and so the rules."""
    operator_names: dict[Rule, list[str]] = {
        _in_fp32: [*_FP32_OPERATORS.split(), *torch_compat.PRIVATE_FP32_OPERATORS],
        _in_half: [*_HALF_OPERATORS.split(), *torch_compat.PRIVATE_HALF_OPERATORS],
        _in_widest: _WIDEST_OPERATORS.split(),
        _as_fused_recurrence: _RECURRENT_OPERATORS.split(),
    }
    library = torch.library.Library("aten", "IMPL")
    for rule, names in operator_names.items():
        for name in names:
            operator = torch_compat.aten_operator(name)
            if operator is not None and not torch_compat.has_cpu_autocast_rule(operator):
                kernel = functools.partial(_autocast_kernel, rule, operator)
                library.impl(operator, kernel, "AutocastCPU", with_keyset=True)
    return library


def _autocast_kernel(
    rule: Rule, operator: Operator, keys: DispatchKeys, *args: Any, **kwargs: Any
) -> Any:
    """Run one call under CPU autocast: by the rule in a rehearsal, and unchanged outside one."""
    if not _thread.rehearsals:
        return operator.redispatch(torch_compat.without_cpu_autocast_key(keys), *args, **kwargs)
    torch.set_autocast_enabled("cpu", False)  # or the rule's own call would come back here
    try:
        return rule(operator, args, kwargs)
    finally:
        torch.set_autocast_enabled("cpu", True)


def _in_fp32(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return operator(*args, **kwargs)  # as on CUDA, a dtype that the caller asks for is kept
    return operator(*_cast_floats(Tensor.float, args), **kwargs)


def _in_half(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    half = torch.get_autocast_dtype("cpu")
    return operator(*_cast_floats(lambda x: x.to(half), args), **kwargs)


def _in_widest(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if any(isinstance(x, Tensor) and x.dtype == torch.float32 for x in args):
        return _in_fp32(operator, args, kwargs)
    return _in_half(operator, args, kwargs)


def _as_fused_recurrence(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run as a fused recurrent kernel: half-precision operands and results, fp32 in between."""
    half = torch.get_autocast_dtype("cpu")
    round_to_half = functools.partial(_thread.rehearsals[-1].round_to, half)
    result = operator(*_cast_floats(round_to_half, args), **kwargs)
    return _cast_floats(lambda x: x.to(half), result)


def _cast_floats(cast: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Cast the tensors that autocast is concerned with: floating point, but not double."""
    if isinstance(value, Tensor):
        is_eligible = value.is_floating_point() and value.dtype != torch.float64
        return cast(value) if is_eligible else value
    if isinstance(value, list | tuple):
        return type(value)(_cast_floats(cast, part) for part in value)
    return value
