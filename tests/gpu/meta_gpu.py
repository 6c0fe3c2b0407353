"""The meta device as a stand-in for a GPU: it shows what the host asks of one, without values."""

import sys
import traceback

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep.runtime import trees
from halfstep.runtime.cuda import capture, kernels

aten = torch.ops.aten

DEVICE = torch.device("meta")

_COPIES = {aten._to_copy, aten.copy_}
_SIZE_DEPENDS_ON_VALUES = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_dim}
_SENDS_ITS_LENGTHS = {aten._ctc_loss, aten._ctc_loss_backward}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def install(monkeypatch):
    """Let a step run on the meta device.

    A graph's replay and a call of cuDNN's recurrent layers become a launch or two, as on a GPU.
    """
    _use_cpu_autocast(monkeypatch)
    for name in ("adam", "adamw"):
        module = sys.modules[f"torch.optim.{name}"]
        monkeypatch.setattr(module, "_device_dtype_check_for_fused", lambda _: None, raising=False)

    def replay():
        torch.ones(1, device=DEVICE)

    monkeypatch.setattr(capture.Recorder, "record", lambda _recorder, _work: replay)
    monkeypatch.setattr(kernels, "launch", lambda *_, **__: replay())
    for layer_class in (nn.LSTM, nn.GRU):
        monkeypatch.setattr(layer_class, "forward", _recurrent_forward)


def _use_cpu_autocast(monkeypatch):
    """The meta device has no autocast of its own."""
    real_init = torch.autocast.__init__
    real_is_enabled = torch.is_autocast_enabled

    def init(autocast, _device_type, *args, **kwargs):
        real_init(autocast, "cpu", *args, **kwargs)

    monkeypatch.setattr(torch.autocast, "__init__", init)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: real_is_enabled("cpu"))


def _recurrent_forward(layer, x):
    """Give an output of the right shape that depends on the input and on every weight."""
    is_packed = isinstance(x, PackedSequence)
    frames = x.data if is_packed else x
    directions = 2 if layer.bidirectional else 1
    weights = torch.cat([weight.flatten() for weight in layer.parameters()])
    output = frames[..., :1] * weights[: directions * layer.hidden_size]
    if is_packed:
        output = x._replace(data=output)
    return output, None


class _LiteralWatch(TorchFunctionMode):
    """Notes ``torch.tensor(..., device=...)``: a blocking copy that the dispatcher hides."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        makes_a_tensor = func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        if makes_a_tensor and result.is_meta and not isinstance(args[-1], torch.Tensor):
            self.waits.append(_describe_call(func))
        return result


class HostWatch(TorchDispatchMode):
    """Records what the host asks of the meta device.

    Attributes:
        launches: The number of operators that would launch a kernel.
        waits: The calls that would make the host wait for a GPU.
        device_mixups: The calls that take tensors from both the host and the device.
    """

    def __init__(self):
        super().__init__()
        self.launches = 0
        self.waits = []
        self.device_mixups = []
        self._literal_watch = _LiteralWatch(self.waits)

    def __enter__(self):
        self._literal_watch.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._literal_watch.__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        operator = func.overloadpacket
        inputs = list(trees.tensors((args, kwargs)))
        on_device = [x for x in inputs if x.is_meta]
        on_host = [x for x in inputs if x.is_cpu and x.ndim > 0]
        destination = args[0].device if operator is aten.copy_ else kwargs.get("device")
        if not on_device and destination != DEVICE:
            return func(*args, **kwargs)
        if _launches_a_kernel(func):
            self.launches += 1

        if operator is aten._local_scalar_dense:
            self.waits.append(_describe_call(func))
            return 1
        if operator in _COPIES and destination and destination.type == "cpu":
            self.waits.append(_describe_call(func))
            values = _made_up_values(on_device[0], kwargs.get("dtype"))
            return args[0].copy_(values) if operator is aten.copy_ else values

        if _waits(operator, args, kwargs, on_host):
            self.waits.append(_describe_call(func))
        takes_host_tensors = operator in _COPIES | _INDEXING | _SENDS_ITS_LENGTHS
        if on_device and on_host and not takes_host_tensors:
            self.device_mixups.append(_describe_call(func))
        if operator is aten._weight_norm_interface_backward:  # PyTorch 2.6 lacks it on this device
            return torch.empty_like(args[1]), torch.empty_like(args[2])
        return func(*args, **kwargs)


def _launches_a_kernel(func):
    is_view = func.is_view or func.overloadpacket is aten._unsafe_view
    only_allocates = "empty" in func.__name__
    return not (is_view or only_allocates)


def _waits(operator, args, kwargs, on_host):
    """Say whether an operator whose result stays on the device would make the host wait."""
    if operator in _COPIES:
        source = args[1] if operator is aten.copy_ else args[0]
        is_non_blocking = kwargs.get("non_blocking") or any(args[2:])
        return source.is_cpu and not is_non_blocking
    if operator in _INDEXING:
        has_a_mask = any(index.dtype == torch.bool for index in trees.tensors(args[1]))
        return bool(on_host) or has_a_mask
    return operator in _SIZE_DEPENDS_ON_VALUES | _SENDS_ITS_LENGTHS


def _made_up_values(tensor, dtype):
    """What the host fetches reads as ones, with a zero last, which says that no buffer is bad."""
    values = torch.ones(tensor.shape, dtype=dtype or tensor.dtype)
    values.view(-1)[-1:] = 0
    return values


def _describe_call(func):
    """Name an operator and the function of halfstep that called it, as in ``_to_copy in _read``."""
    callers = [frame.name for frame in traceback.extract_stack() if "/halfstep/" in frame.filename]
    operator_name = func.__name__.split(".")[0]
    return f"{operator_name} in {callers[-1] if callers else 'a test'}"
