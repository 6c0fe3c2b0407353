"""CUDA's autocast rules, on a CPU.

CPU autocast already lowers the same products as CUDA's. It differs in leaving softmax, the norms
and the like in half precision, and recurrent cells in fp32. The missing rules are registered at the
dispatcher's autocast key, so they also reach operations inside PyTorch's own composite functions,
and ``torch.autocast("cpu", enabled=False)`` turns them off as it does the others. Outside a
rehearsal they pass every call through unchanged.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_TO_FP32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm group_norm
    frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity dist pdist renorm logsumexp
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa rms_norm
    softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList norm.Scalar norm.ScalarOpt_dim
"""
_TO_HALF = "mv addmv addr einsum linalg_multi_dot chain_matmul convolution _convolution"
_TO_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot tensordot scatter_add index_put"
_RECURRENT = """
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell lstm.input lstm.data gru.input gru.data
    rnn_tanh.input rnn_tanh.data rnn_relu.input rnn_relu.data
"""

Rule = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class _Rehearsal:
    """The state of one pass."""

    def __init__(self) -> None:
        self.rounded_weights: dict[tuple[int, int, bool], tuple[Tensor, Tensor]] = {}


_rehearsals: list[_Rehearsal] = []


def _each(cast: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Cast the tensors that autocast is concerned with: floating point, but not double."""
    if isinstance(value, Tensor):
        return cast(value) if value.is_floating_point() and value.itemsize < 8 else value
    if isinstance(value, list | tuple):
        return type(value)(_each(cast, part) for part in value)
    return value


def _in_fp32(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return op(*args, **kwargs)  # as on CUDA, a type that is asked for stands
    return op(*_each(Tensor.float, args), **kwargs)


def _in_half(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    half = torch.get_autocast_dtype("cpu")
    return op(*_each(lambda x: x.to(half), args), **kwargs)


def _in_widest(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    wide = any(isinstance(x, Tensor) and x.dtype == torch.float32 for x in args)
    return (_in_fp32 if wide else _in_half)(op, args, kwargs)


def _fused_in_half(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As a fused recurrent kernel: half-precision operands and results, fp32 in between."""
    half, rounded = torch.get_autocast_dtype("cpu"), _rehearsals[-1].rounded_weights

    def round_off(x: Tensor) -> Tensor:
        if not isinstance(x, torch.nn.Parameter):
            return x.to(half).float()
        # The rounded copy is fp32, so the gradients of an unrolled cell add up in fp32.
        key = (id(x), x._version, torch.is_grad_enabled())
        if key not in rounded:
            rounded[key] = (x, x.to(half).float())
        return rounded[key][1]

    return _each(lambda x: x.to(half), op(*_each(round_off, args), **kwargs))


def _kernel(rule: Rule, op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if not _rehearsals:
        return op.redispatch(keys.remove(torch._C.DispatchKey.AutocastCPU), *args, **kwargs)
    torch.set_autocast_enabled("cpu", False)
    try:
        return rule(op, args, kwargs)
    finally:
        torch.set_autocast_enabled("cpu", True)


@functools.cache
def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    rules = {
        _TO_FP32: _in_fp32,
        _TO_HALF: _in_half,
        _TO_WIDEST: _in_widest,
        _RECURRENT: _fused_in_half,
    }
    for names, rule in rules.items():
        for name in names.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
            if op and not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "AutocastCPU"):
                kernel = functools.partial(_kernel, rule, op)
                library.impl(op, kernel, "AutocastCPU", with_keyset=True)
    return library


@contextmanager
def cuda_rules() -> Iterator[None]:
    """Inside, CPU autocast follows CUDA's rules, and obeys a model's regions for "cuda"."""
    _register()
    _rehearsals.append(_Rehearsal())
    original = torch.autocast.__init__

    def redirected(self: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
        original(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    torch.autocast.__init__ = redirected  # type: ignore[method-assign]
    try:
        yield
    finally:
        torch.autocast.__init__ = original  # type: ignore[method-assign]
        _rehearsals.pop()
