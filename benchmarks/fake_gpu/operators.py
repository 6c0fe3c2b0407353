"""Running PyTorch's operators on the fake GPU.

An operator's results are laid out by its meta kernel. Their values, if any are wanted, come from
its CPU kernel, and only when the timeline runs the work: a capture computes nothing, and a replay
repeats the recorded calls on the recorded memory, with every Python number as it was.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fake_gpu.tensors import GPU, NOT_A_NUMBER, DeviceTensor, Layout, Memory
from fake_gpu.timeline import Call, Race, Timeline, Work, caller

aten = torch.ops.aten

_CPU = torch.device("cpu")
_META = torch.device("meta")
_ANY_SIZE = 1 << 50
_CACHED_CALLS = 1 << 16

_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes, aten.lift_fresh}
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_ALLOCATIONS |= {aten.new_empty_strided}
_MATMULS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_SEND_THEIR_LENGTHS = {aten._ctc_loss, aten._ctc_loss_backward}
_QUESTIONS_TO_LIBRARIES = {"_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"}
_DEPEND_ON_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_WRITE_WITHOUT_SAYING = {aten.native_batch_norm: ("running_mean", "running_var")}


class _Stored(NamedTuple):
    """A device tensor as a kernel knows it: an address, which keeps no tensor alive."""

    layout: Layout
    storage: torch.UntypedStorage


class _Facts(NamedTuple):
    """What an operator's schema tells."""

    name: str
    is_view: bool
    is_random: bool
    is_composite: bool
    written: tuple[tuple[int, str], ...]
    """The position and the name of each argument that it changes."""
    returns_written: bool


class Dispatcher(TorchDispatchMode):
    """Takes every operator that involves the fake GPU.

    Attributes:
        generator: The GPU's. A replay draws from its state at that time, as on CUDA.
        made_up_values: Gives what the host reads in a tensor, if nothing is computed.
    """

    def __init__(self, timeline: Timeline, computes: bool) -> None:
        super().__init__()
        self.timeline = timeline
        self.computes = computes
        self.generator = torch.Generator()
        self.made_up_values: Callable[[Tensor], Tensor] = torch.ones_like
        self._pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an operator on the host, or between the host and the device, or on the device."""
        kwargs = kwargs or {}
        operator = func.overloadpacket
        tensors = list(_tensors_in((args, tuple(kwargs.values()))))
        target = kwargs.get("device")
        is_for_device = target is not None and target.type == GPU.type
        if not is_for_device and not any(isinstance(x, DeviceTensor) for x in tensors):
            return self._on_host(func, args, kwargs)

        if operator.__name__ in _QUESTIONS_TO_LIBRARIES:
            return False
        if operator is aten.is_set_to:
            first, second = args
            return first.memory is second.memory and Layout.of(first) == Layout.of(second)
        facts = _facts_of(func)
        if facts.is_composite:  # under inference mode, nothing has decomposed it yet
            with self:
                return func.decompose(*args, **kwargs)
        if operator is aten._to_copy and (target or GPU).type != args[0].device.type:
            dtype = kwargs.get("dtype") or args[0].dtype
            layout = Layout.of(torch.empty_like(_as_meta(args[0]), dtype=dtype))
            copy = self.allocate(layout) if is_for_device else self._host_tensor(layout, kwargs)
            return self._transfer(copy, args[0], kwargs.get("non_blocking", False))
        if operator is aten.copy_ and args[0].device != args[1].device:
            return self._transfer(args[0], args[1], any(args[2:]))
        if target is not None and not is_for_device:  # as in ``empty_like(x, device="cpu")``
            return self._on_host(func, _map(self._made_up, args), kwargs)
        if facts.is_view:
            return self._view(func, args, kwargs)
        if _needs_values(func, args, kwargs):
            return self._wait_and_run(func, args, kwargs)
        self._check_host_tensors(func, args, tensors)
        return self._launch_operator(func, facts, args, kwargs)

    def allocate(self, layout: Layout) -> DeviceTensor:
        """Make a tensor in new memory."""
        return DeviceTensor(layout, Memory(self.timeline, layout.bytes, self.computes))

    def launch(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        *,
        results: Any = None,
        changed: Sequence[Tensor] = (),
        is_random: bool = False,
    ) -> None:
        """Queue a kernel, which fills ``results`` by calling ``function`` on CPU tensors."""
        timeline = self.timeline
        if is_random and timeline.generator_is_in_capture and not timeline.open_capture:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
        compute = None
        if self.computes:
            with _on_the_cpu():
                stored = _map(_store, (arguments, results))
            compute = functools.partial(self._compute, function, *stored, is_random)
        reads = _blocks_of(arguments)
        timeline.launch(Work(Call(name, caller()), reads, _blocks_of((results, changed)), compute))

    def _compute(self, function: Any, arguments: Any, results: Any, is_random: bool) -> None:
        with _on_the_cpu(), self._drawing_on_the_device(is_random):
            values = function(*_map(_load, arguments))
            if results is not None:
                _copy_results(_map(_load, results), values)

    @contextmanager
    def _drawing_on_the_device(self, is_random: bool) -> Iterator[None]:
        if not is_random:
            yield
            return
        host_state = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host_state)

    def _launch_operator(self, func: Any, facts: _Facts, args: Any, kwargs: Any) -> Any:
        layouts = _result_layouts(func, _map(_describe, args), _describe_keywords(kwargs))
        written = [args[at] if at < len(args) else kwargs.get(name) for at, name in facts.written]
        results = None
        if not facts.returns_written:
            results = _map(lambda x: self.allocate(x) if isinstance(x, Layout) else x, layouts)
        if func.overloadpacket in _ALLOCATIONS:
            return results
        if func.overloadpacket in _MATMULS:
            self._make_cublas_workspace()

        self.launch(
            facts.name,
            functools.partial(_run_on_cpu, func, tuple(kwargs)),
            (args, tuple(kwargs.values())),
            results=results,
            changed=list(_tensors_in(written)),
            is_random=facts.is_random,
        )
        if facts.name.startswith("_foreach_") and not _has_one_foreach_kernel(func, args):
            for _ in args[0][1:]:
                self.timeline.launch(Work(Call(f"{facts.name}, tensor by tensor", caller())))
        if facts.returns_written:
            return written[0] if len(func._schema.returns) == 1 else tuple(written)
        return results

    def _make_cublas_workspace(self) -> None:
        stream = self.timeline.current_stream
        if not stream.has_cublas_workspace and self.timeline.open_capture:
            self.timeline.reject_capture("making cuBLAS's workspace")
        stream.has_cublas_workspace = True

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        base = args[0]
        if torch.Tag.inplace_view in func.tags:
            return self._change_layout(func, args, kwargs)
        layouts = _result_layouts(func, _map(_describe, args), _describe_keywords(kwargs))
        with torch.inference_mode(base.is_inference()):
            return _map(lambda layout: DeviceTensor(layout, base.memory), layouts)

    def _change_layout(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        """Run an operator such as ``squeeze_``, ``resize_`` or ``set_``."""
        tensor = args[0]
        layout = _result_layouts(func, _map(_describe, args), _describe_keywords(kwargs))
        memory = args[1].memory if func.overloadpacket is aten.set_ else tensor.memory
        if layout.bytes > memory.storage.nbytes():
            memory = self.allocate(layout).memory
        with torch._C._DisableTorchDispatch():
            tensor.data = DeviceTensor(layout, memory)
        return tensor

    def _check_host_tensors(self, func: Any, args: Any, tensors: list[Tensor]) -> None:
        """Refuse a tensor on the host, unless it is a scalar or an index, which is copied."""
        if func.overloadpacket in _INDEXING:
            if any(x.is_cpu for x in _tensors_in(args[1:2])):
                self.timeline.wait(_facts_of(func).name, self.timeline.current_stream.clock)
            return
        takes_only_a_shape = func.__name__.startswith("new_") or "_like" in func.__name__
        if not takes_only_a_shape and any(x.is_cpu and x.ndim > 0 for x in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")

    def _wait_and_run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator whose result, or its shape, the host must be told by the device."""
        name = _facts_of(func).name
        self.launch(name, lambda *_: None, args)
        self.timeline.wait(name, self.timeline.current_stream.clock)
        values = _map(self._values_of, (args, tuple(kwargs.values())))
        results = _run_on_cpu(func, tuple(kwargs), *values)
        if _facts_of(func).returns_written:
            return args[0]
        return _map(lambda x: self._adopt(x) if isinstance(x, Tensor) else x, results)

    def _adopt(self, values: Tensor) -> DeviceTensor:
        tensor = self.allocate(Layout.of(values.contiguous()))
        if self.computes:
            self._values_of(tensor).copy_(values)
        return tensor

    def _values_of(self, x: Any) -> Any:
        return _load(_store(x)) if self.computes else self._made_up(x)

    def _made_up(self, x: Any) -> Any:
        if not isinstance(x, DeviceTensor):
            return x
        return self.made_up_values(torch.empty(x.shape, dtype=x.dtype))

    # The host's side

    def _on_host(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator on the CPU. Pinned memory is ordinary memory, of which a list is kept."""
        operator = func.overloadpacket
        if operator is aten.is_pinned:
            return self._is_pinned(args[0])
        if operator in (aten._pin_memory, aten.pin_memory):
            return self._pin(args[0].clone())
        if kwargs.get("pin_memory"):
            return self._pin(func(*args, **kwargs | {"pin_memory": False}))
        return func(*args, **kwargs)

    def _pin(self, tensor: Tensor) -> Tensor:
        self._pinned.add(tensor.untyped_storage())
        return tensor

    def _is_pinned(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._pinned

    def _host_tensor(self, layout: Layout, kwargs: Any) -> Tensor:
        tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype)
        return self._pin(tensor) if kwargs.get("non_blocking") else tensor

    def _transfer(self, target: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
        """Copy between the host and the device. Only pinned memory lets the host go on."""
        on_host = source if source.is_cpu else target
        is_asynchronous = non_blocking and self._is_pinned(on_host)
        name = "copy to the device" if source.is_cpu else "copy to the host"
        if self.timeline.open_capture and not is_asynchronous:
            self.timeline.reject_capture(f"a blocking {name}, in {caller()},")

        call = Call(name, caller())
        if source.is_cpu:
            stored = _store(target) if self.computes else None
            compute = functools.partial(self._upload, stored, source.detach(), call)
            self.timeline.launch(Work(call, writes=_blocks_of(target), compute=compute))
        else:
            stored = _store(source) if self.computes else None
            compute = functools.partial(self._download, target.detach(), stored)
            self.timeline.launch(Work(call, reads=_blocks_of(source), compute=compute))
        if not is_asynchronous:
            self.timeline.wait(name, self.timeline.current_stream.clock)
        return target

    def _upload(self, target: _Stored | None, source: Tensor, call: Call) -> None:
        """Copy at once, and check later that the host left the source alone until it had waited."""
        if target is None:
            return
        with _on_the_cpu():
            _load(target).copy_(source)
            sent = source.clone()

        def check() -> None:
            with _on_the_cpu():
                is_same = bool(((source == sent) | (source.isnan() & sent.isnan())).all())
            if not is_same:
                raise Race(f"the host changed the source of '{call}' before that had finished")

        self.timeline.when_finished(check)

    def _download(self, target: Tensor, source: _Stored | None) -> None:
        """Fill the target with NaN, and give it its values only once the host has waited."""
        with _on_the_cpu():
            values = _load(source).clone() if source else self.made_up_values(target)
            if target.is_contiguous():
                target.data.view(-1).view(torch.uint8).fill_(NOT_A_NUMBER)

        def deliver() -> None:
            with _on_the_cpu():
                target.data.copy_(values)

        self.timeline.when_finished(deliver)


@contextmanager
def _on_the_cpu() -> Iterator[None]:
    with _disable_current_modes(), torch.no_grad():
        yield


def has_kernel(func: Any, dispatch_key: str) -> bool:
    """Tell if the operator has a kernel of its own for the key."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), dispatch_key)


@functools.cache
def _facts_of(func: Any) -> _Facts:
    schema = func._schema
    also_written = _WRITE_WITHOUT_SAYING.get(func.overloadpacket, ())
    written = [
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in also_written
    ]
    is_view = func.is_view or func.overloadpacket in _VIEWS or torch.Tag.inplace_view in func.tags
    return _Facts(
        name=func.overloadpacket.__name__,
        is_view=is_view,
        is_random=torch.Tag.nondeterministic_seeded in func.tags,
        is_composite=has_kernel(func, "CompositeImplicitAutograd") and not has_kernel(func, "CPU"),
        written=tuple(written),
        returns_written=any(result.alias_info for result in schema.returns),
    )


def _needs_values(func: Any, args: Any, kwargs: Any) -> bool:
    operator = func.overloadpacket
    if operator in _INDEXING:
        return any(index.dtype == torch.bool for index in _tensors_in(args[1]))
    if operator is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    return operator in _SEND_THEIR_LENGTHS or not _DEPEND_ON_VALUES.isdisjoint(func.tags)


def _has_one_foreach_kernel(func: Any, args: Any) -> bool:
    """Tell if CUDA takes the lists at once. One odd tensor makes it launch a kernel for each."""
    lists = [x for x in args if isinstance(x, list | tuple) and isinstance(x[0], Tensor)]
    dtypes = [{tensor.dtype for tensor in tensors} for tensors in lists]
    if func.overloadpacket is not aten._foreach_copy_:
        dtypes = [set().union(*dtypes)]
    if any(len(kinds) > 1 for kinds in dtypes):
        return False
    for tensors in zip(*lists, strict=True):
        layouts = [Layout.of(tensor) for tensor in tensors]
        if not layouts[0].is_dense or len({layout.steps for layout in layouts}) > 1:
            return False
    return True


def _run_on_cpu(func: Any, keywords: tuple[str, ...], args: Any, values: Any) -> Any:
    """Call an operator's CPU kernel. What only CUDA's can do with mixed types is done in fp32."""
    kwargs = dict(zip(keywords, values, strict=True))
    if "device" in kwargs:
        kwargs["device"] = _CPU
    operator = func.overloadpacket
    if operator in (aten._softmax, aten._log_softmax) and args[2]:
        return func(args[0].float(), args[1], False)
    if operator in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        return func(*args[:3], args[0].dtype)
    if func._overloadname == "dtype" and operator in _MATMULS:
        widened = [x.float() for x in args if isinstance(x, Tensor)]
        return operator.default(*widened, **kwargs)
    return func(*args, **kwargs)


def _copy_results(results: Any, values: Any) -> None:
    if isinstance(results, Tensor):
        if values is not None and values.numel() == results.numel():  # else CUDA's alone has it
            results.copy_(values.view_as(results) if values.shape != results.shape else values)
    elif isinstance(results, list | tuple):
        for result, value in zip(results, values, strict=True):
            _copy_results(result, value)


# Layouts of results


class _Number(NamedTuple):
    """A number with its type, since 1, 1.0 and True are equal but give results of other types."""

    kind: type
    value: float


class _HostScalar(NamedTuple):
    dtype: torch.dtype


def _describe(x: Any) -> Any:
    if isinstance(x, Tensor):
        return _HostScalar(x.dtype) if x.is_cpu and x.ndim == 0 else Layout.of(x)
    if isinstance(x, bool | int | float):
        return _Number(type(x), x)
    return x


def _describe_keywords(kwargs: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    return tuple((name, _map(_describe, value)) for name, value in kwargs.items())


@functools.lru_cache(maxsize=_CACHED_CALLS)
def _result_layouts(func: Any, args: Any, keywords: tuple[tuple[str, Any], ...]) -> Any:
    """Run the meta kernel, which also checks the arguments. Most are slow, being Python."""
    kwargs = {name: _map(_as_meta, value) for name, value in keywords}
    if "device" in kwargs:
        kwargs["device"] = _META
    args = _map(_as_meta, args)
    if func.overloadpacket is aten._weight_norm_interface_backward:  # PyTorch 2.6 has none
        return Layout.of(args[1]), Layout.of(args[2])
    results = func(*args, **kwargs)
    return _map(lambda x: Layout.of(x) if isinstance(x, Tensor) else x, results)


def _as_meta(x: Any) -> Any:
    if isinstance(x, Tensor):
        x = Layout.of(x)
    if isinstance(x, Layout):
        return x.on(torch.UntypedStorage(_ANY_SIZE, device=_META))
    if isinstance(x, _HostScalar):
        return torch.ones((), dtype=x.dtype)
    return x.value if isinstance(x, _Number) else x


# Arguments


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Map the leaves of nested lists and tuples. The result is hashable if they are."""
    if type(tree) in (list, tuple, torch.Size) or hasattr(tree, "n_sequence_fields"):
        return tuple(_map(function, branch) for branch in tree)
    return function(tree)


def _tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, list | tuple):
        for branch in tree:
            yield from _tensors_in(branch)


def _blocks_of(tree: Any) -> list[Any]:
    return [x.memory.block for x in _tensors_in(tree) if isinstance(x, DeviceTensor)]


def _store(x: Any) -> Any:
    if isinstance(x, DeviceTensor):
        return _Stored(Layout.of(x), x.memory.storage)
    return x.clone() if isinstance(x, Tensor) else x  # a host's scalar is passed by value


def _load(x: Any) -> Any:
    return x.layout.on(x.storage) if isinstance(x, _Stored) else x
