"""The meta device as a stand-in for a GPU: it shows what the host asks of one, without values."""

import sys
import traceback
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep.runtime import trees
from halfstep.runtime.cuda import capture, graphs

aten = torch.ops.aten

DEVICE = torch.device("meta")

_SIZE_DEPENDS_ON_VALUES = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_dim}
_SENDS_ITS_LENGTHS = {aten._ctc_loss, aten._ctc_loss_backward}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def install(monkeypatch):
    """A graph's replay and a call of cuDNN's recurrences are a launch or two, as on a GPU."""
    autocast, is_enabled = torch.autocast.__init__, torch.is_autocast_enabled
    monkeypatch.setattr(
        torch.autocast, "__init__", lambda self, _, *a, **k: autocast(self, "cpu", *a, **k)
    )
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: is_enabled("cpu"))
    for name in ("adam", "adamw"):
        module = sys.modules[f"torch.optim.{name}"]
        monkeypatch.setattr(module, "_device_dtype_check_for_fused", lambda _: None, raising=False)
    monkeypatch.setattr(capture.Recorder, "record", lambda *_: lambda: torch.ones(1, device=DEVICE))
    monkeypatch.setattr(graphs, "_disable_current_modes", nullcontext)  # to watch a recording too
    for kind in (nn.LSTM, nn.GRU):
        monkeypatch.setattr(kind, "forward", _recurrence)


def _recurrence(module, x):
    frames = x.data if isinstance(x, PackedSequence) else x
    weights = torch.cat([weight.flatten() for weight in module.parameters()])
    out = frames[..., :1] * weights[: module.hidden_size * (1 + module.bidirectional)]
    return (x._replace(data=out) if isinstance(x, PackedSequence) else out), None


class _Literals(TorchFunctionMode):
    """``torch.tensor(..., device=...)`` makes a blocking copy that the dispatcher does not show."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        makes = func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        if makes and result.is_meta and not isinstance(args[-1], torch.Tensor):
            _note(self.waits, func)
        return result


class Watch(TorchDispatchMode):
    """Counts the operators that launch something, and lists those that would make the host wait
    or that mix devices. What is fetched reads as ones, with a zero last: no buffer is spoiled."""

    def __init__(self):
        super().__init__()
        self.launches, self.waits, self.strays = 0, [], []
        self._literals = _Literals(self.waits)

    def __enter__(self):
        self._literals.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._literals.__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket
        given = list(trees.tensors((args, kwargs)))
        here = [x for x in given if x.is_meta]
        on_host = [x for x in given if x.is_cpu and x.ndim]
        target = kwargs.get("device") or (args[0].device if name is aten.copy_ else None)
        if not here and target != DEVICE:
            return func(*args, **kwargs)
        self.launches += not (func.is_view or "empty" in func.__name__ or name is aten._unsafe_view)

        if name is aten._local_scalar_dense:
            _note(self.waits, func)
            return 1
        if name in (aten._to_copy, aten.copy_) and target and target.type == "cpu":
            _note(self.waits, func)
            fetched = torch.ones(here[0].shape, dtype=kwargs.get("dtype") or here[0].dtype)
            fetched.view(-1)[-1:] = 0
            return fetched if name is aten._to_copy else args[0].copy_(fetched)
        if name in (aten._to_copy, aten.copy_):
            is_sent = args[name is aten.copy_].is_cpu
            waits = is_sent and not (kwargs.get("non_blocking") or any(args[2:]))
        elif name in _INDEXING:
            waits = on_host or any(x.dtype == torch.bool for x in trees.tensors(args[1]))
        else:
            waits = name in _SIZE_DEPENDS_ON_VALUES | _SENDS_ITS_LENGTHS
            if here and on_host and name not in _SENDS_ITS_LENGTHS:
                _note(self.strays, func)
        if waits:
            _note(self.waits, func)
        if name is aten._weight_norm_interface_backward:  # which PyTorch 2.6 lacks for this device
            return torch.empty_like(args[1]), torch.empty_like(args[2])
        return func(*args, **kwargs)


def _note(found, func):
    frames = [frame for frame in traceback.extract_stack() if "/halfstep/" in frame.filename]
    found.append(f"{func.__name__.split('.')[0]} in {frames[-1].name if frames else 'a test'}")
