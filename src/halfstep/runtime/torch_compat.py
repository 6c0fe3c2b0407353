"""Every private PyTorch name that halfstep uses, each behind a small function.

PyTorch may rename or drop a private name in any release. So none is looked up before it is needed,
and a missing one disables only what depends on it, in one of three ways:

- A public equivalent takes over, such as a loop in place of a foreach operator.
- The run goes on without a ``Feature``, and prints one line.
- If the user asked for that very feature, a ``UsageError`` names it and PyTorch's version.

Every look-up goes through ``getattr``, which lets the tests hide each name in turn.
"""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import torch
from torch import Tensor, nn

from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import warn

Operator: TypeAlias = Any
"""One overload of an ATen operator, such as ``torch.ops.aten.mm.default``. Its class is private."""

DispatchKeys: TypeAlias = Any
"""The set of keys by which PyTorch's dispatcher picks a kernel. Its class is private."""

KeyValueStore: TypeAlias = Any
"""A store of ``torch.distributed``, through which processes meet. Its class is private."""


# Looking names up


@functools.cache
def _find(path: str) -> Any:
    """Return what ``"module:attribute.attribute"`` names, or ``None`` if this PyTorch lacks it."""
    module_name, _, attributes = path.partition(":")
    try:
        value: Any = importlib.import_module(module_name)
    except ImportError:
        return None
    for attribute in attributes.split("."):
        value = getattr(value, attribute, None)
        if value is None:
            return None
    return value


@dataclass(frozen=True)
class Feature:
    """Something that halfstep can do only with certain private names."""

    description: str
    """It completes "Going on without ..."."""
    paths: tuple[str, ...]

    def is_available(self) -> bool:
        """Return whether this PyTorch has all of the names."""
        return _first_missing(self) is None

    def check(self) -> bool:
        """Return whether it is available. If not, say so, once in a process."""
        missing = _first_missing(self)
        if missing is not None:
            _say_going_on_without(self.description, missing)
        return missing is None

    def require(self, remedy: str) -> None:
        """Raise a ``UsageError`` if it is not available. For a feature that the user asked for."""
        missing = _first_missing(self)
        if missing is not None:
            raise UsageError(
                f"halfstep needs {missing} for {self.description}, and PyTorch "
                f"{torch.__version__} lacks it. {remedy}, or install another version of PyTorch."
            )


@functools.cache
def _first_missing(feature: Feature) -> str | None:
    for path in feature.paths:
        if _find(path) is None:
            return path.replace(":", ".")
    return None


@functools.cache
def _say_going_on_without(description: str, missing: str) -> None:
    warn(f"Going on without {description}: PyTorch {torch.__version__} lacks {missing}.")


# One operation on a list of tensors, which on a GPU is one kernel launch instead of many


def foreach_mul_(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    """Multiply each tensor by the scalar ``factor``, in place."""
    multiply = _find("torch:_foreach_mul_")
    if multiply is not None:
        multiply(tensors, factor)
        return
    for tensor in tensors:
        tensor.mul_(factor)


def foreach_add_(tensors: Sequence[Tensor], others: Sequence[Tensor], alpha: float = 1) -> None:
    """Add ``alpha * others[i]`` to each ``tensors[i]``, in place."""
    add = _find("torch:_foreach_add_")
    if add is not None:
        add(tensors, others, alpha=alpha)
        return
    for tensor, other in zip(tensors, others, strict=True):
        tensor.add_(other, alpha=alpha)


def foreach_lerp_(tensors: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    """Move each ``tensors[i]`` the fraction ``weight`` of the way to ``ends[i]``, in place."""
    lerp = _find("torch:_foreach_lerp_")
    if lerp is not None:
        lerp(tensors, ends, weight)
        return
    for tensor, end in zip(tensors, ends, strict=True):
        tensor.lerp_(end, weight)


def foreach_copy_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each ``sources[i]`` into ``targets[i]``."""
    copy = _find("torch:_foreach_copy_")
    if copy is not None:
        copy(targets, sources)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def foreach_zero_(tensors: Sequence[Tensor]) -> None:
    """Fill each tensor with zeros."""
    zero = _find("torch:_foreach_zero_")
    if zero is not None:
        zero(tensors)
        return
    for tensor in tensors:
        tensor.zero_()


def foreach_norm(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return each tensor's L2 norm, as a scalar on that tensor's device."""
    norm = _find("torch:_foreach_norm")
    if norm is None:
        return [torch.linalg.vector_norm(tensor) for tensor in tensors]
    norms: Sequence[Tensor] = norm(tensors)
    return norms


def weight_norm(direction: Tensor, gains: Tensor) -> Tensor:
    """Scale each ``direction[i]`` to the L2 norm ``gains[i]``, in one pass over the weights."""
    fused = _find("torch:_weight_norm")
    if fused is None:
        norms = torch.linalg.vector_norm(direction.flatten(1), dim=1).view_as(gains)
        scaled: Tensor = direction * (gains / norms)
    else:
        scaled = fused(direction, gains, 0)
    return scaled


# Modules' own tables. The public iterators over them are too slow to run in every step.


@functools.cache
def _modules_have(attribute: str) -> bool:
    return getattr(nn.Module(), attribute, None) is not None


def has_hooks(module: nn.Module) -> bool:
    """Return whether the module has forward or backward hooks, or whether that cannot be told."""
    names = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return any(getattr(module, name, True) for name in names)


def own_parameters(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    """Return the parameters that these modules hold directly. Tied ones may come up twice."""
    if not _modules_have("_parameters"):
        return [parameter for module in modules for parameter in module.parameters(recurse=False)]
    return [
        parameter
        for module in modules
        for parameter in module._parameters.values()
        if parameter is not None
    ]


def all_modules(model: nn.Module) -> list[nn.Module]:
    """Return the model and its descendants, each once, in a tenth of ``modules()``'s time."""
    if not _modules_have("_modules"):
        return list(model.modules())
    modules = [model]
    seen = {id(model), id(None)}
    for module in modules:  # which grows meanwhile
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)  # type: ignore[arg-type]
    return modules


def get_parameter(module: nn.Module, name: str) -> Tensor | None:
    """Return what the module holds under a parameter's name. Needs ``HALF_WEIGHTS``."""
    return module._parameters.get(name)


def set_parameter(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Put any tensor under a parameter's name, as ``setattr`` would not. Needs ``HALF_WEIGHTS``."""
    module._parameters[name] = tensor  # type: ignore[assignment]


def modules_with_buffers(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Return those of the modules that hold a buffer directly."""
    if not _modules_have("_buffers"):
        return [module for module in modules if own_buffers(module)]
    return [module for module in modules if module._buffers]


def own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    """Return the buffers that the module holds directly, by name. Copy the mapping to keep it."""
    if not _modules_have("_buffers"):
        return dict(module.named_buffers(recurse=False, remove_duplicate=False))
    return module._buffers


class ModuleTables(NamedTuple):
    """The dicts in which a module keeps what is registered with it, by name."""

    parameters: dict[str, Any]
    buffers: dict[str, Any]
    children: dict[str, Any]


def own_tables(module: nn.Module) -> ModuleTables:
    """Return the module's own dicts, or copies if PyTorch hides them, which show no assignment."""
    if all(map(_modules_have, ("_parameters", "_buffers", "_modules"))):
        return ModuleTables(module._parameters, module._buffers, module._modules)
    parameters = dict(module.named_parameters(recurse=False))
    return ModuleTables(parameters, dict(own_buffers(module)), dict(module.named_children()))


def set_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> None:
    """Put another tensor under a buffer's name, without running registration hooks."""
    if _modules_have("_buffers"):
        module._buffers[name] = buffer
    else:
        setattr(module, name, buffer)


def persistent_buffers(module: nn.Module) -> list[Tensor]:
    """Return the buffers that the module holds directly and that are part of its state dict."""
    buffers = {name: buffer for name, buffer in own_buffers(module).items() if buffer is not None}
    if not buffers:
        return []
    if _modules_have("_non_persistent_buffers_set"):
        left_out = module._non_persistent_buffers_set
    else:
        left_out = buffers.keys() - module.state_dict().keys()
    return [buffer for name, buffer in buffers.items() if name not in left_out]


def dropout_classes() -> tuple[type[nn.Module], ...]:
    """Return the classes of the dropout layers, which all keep their probability in ``p``."""
    base_class = _find("torch.nn.modules.dropout:_DropoutNd")
    if base_class is not None:
        return (base_class,)
    return (
        nn.Dropout,
        nn.Dropout1d,
        nn.Dropout2d,
        nn.Dropout3d,
        nn.AlphaDropout,
        nn.FeatureAlphaDropout,
    )


def tensor_version(tensor: Tensor) -> int | None:
    """Return a number that grows whenever the tensor is changed in place, if PyTorch has one."""
    return getattr(tensor, "_version", None)


def tensor_versions(tensors: Iterable[Tensor]) -> list[int | None]:
    """Return ``tensor_version`` of each, without a call for each."""
    return [getattr(tensor, "_version", None) for tensor in tensors]


# Optimizers


def runs_other_code_in_its_step(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether ``optimizer.step`` has hooks or a wrapper, or whether that cannot be told."""
    hook_tables = [
        getattr(optimizer, "_optimizer_step_pre_hooks", None),
        getattr(optimizer, "_optimizer_step_post_hooks", None),
        _find("torch.optim.optimizer:_global_optimizer_pre_hooks"),
        _find("torch.optim.optimizer:_global_optimizer_post_hooks"),
    ]
    if any(table is None or table for table in hook_tables):
        return True
    wrapper = vars(optimizer).get("step")
    # A PyTorch scheduler's wrapper only notes that the optimizer has stepped.
    return wrapper is not None and not getattr(wrapper, "_wrapped_by_lr_sched", False)


# Single operators


def softmax_backward(grad: Tensor, probabilities: Tensor, dim: int) -> Tensor:
    """Return the gradient of a softmax's input, from that of its output ``probabilities``."""
    backward = _find("torch:ops.aten._softmax_backward_data")
    if backward is None:
        return probabilities * (grad - (grad * probabilities).sum(dim, keepdim=True))
    grad_input: Tensor = backward(grad, probabilities, dim, grad.dtype)
    return grad_input


_ONEDNN_LINEAR = "torch:ops.mkldnn._linear_pointwise.default"
_ONEDNN_PACK = "torch:ops.mkldnn._reorder_linear_weight"


def has_onednn_linear() -> bool:
    """Return whether ``onednn_linear`` can be called. If not, use a plain matmul."""
    return _find(_ONEDNN_LINEAR) is not None


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute ``x @ weight.T + bias`` with oneDNN. The weight may be packed."""
    output: Tensor = _find(_ONEDNN_LINEAR)(x, weight, bias, "none", [], "")  # no activation
    return output


def has_onednn_packing() -> bool:
    """Return whether ``onednn_pack`` and ``onednn_linear`` can both be called."""
    return has_onednn_linear() and _find(_ONEDNN_PACK) is not None


def onednn_pack(weight: Tensor, rows: int) -> Tensor:
    """Rearrange a contiguous ``(out, in)`` weight for oneDNN's kernel for inputs of ``rows``."""
    packed: Tensor = _find(_ONEDNN_PACK)(weight, rows)
    return packed


# Lending gathered weights to a sharded model

_TOP_SAVED_TENSOR_HOOKS = "torch:_C._autograd._top_saved_tensors_default_hooks"

MODEL_SHARDING = Feature(
    "sharding a model",
    (
        "torch.distributed.fsdp:FSDPModule.set_unshard_in_backward",
        "torch:Tensor._version",
        "torch:Tensor._base",
    ),
)


class _InterceptedParameters(dict[str, Any]):
    """A module's table of parameters, from which each is read through a function."""

    intercept: Callable[[Tensor], Tensor]

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        return None if parameter is None else self.intercept(parameter)

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self:
            return default
        return self[name]

    def values(self) -> Any:
        return [self[name] for name in self]

    def items(self) -> Any:
        return [(name, self[name]) for name in self]


def intercept_parameters(module: nn.Module, intercept: Callable[[Tensor], Tensor]) -> None:
    """Have whoever reads one of the module's own parameters get ``intercept(parameter)``."""
    table = _InterceptedParameters(module._parameters)
    table.intercept = intercept
    vars(module)["_parameters"] = table


def version_of(tensor: Tensor) -> int:
    """Return how often the tensor has been changed in place. Needs ``MODEL_SHARDING``."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this is a view of, or else itself. Needs ``MODEL_SHARDING``."""
    return tensor if tensor._base is None else tensor._base


def current_pack_hook() -> Callable[[Tensor], object] | None:
    """Return the first function of the ``saved_tensors_hooks`` in force, if that can be told."""
    top_hooks = _find(_TOP_SAVED_TENSOR_HOOKS)
    hooks = top_hooks and top_hooks(True)
    return hooks[0] if hooks else None


# Hooks that see every operator, below autograd

_DISPATCH_MODE = "torch.utils._python_dispatch:TorchDispatchMode"
_DISABLE_DISPATCH_MODES = "torch.utils._python_dispatch:_disable_current_modes"
_CURRENT_NODE = "torch:_C._current_autograd_node"
_NEXT_NODE_NUMBER = "torch:_C._autograd._get_sequence_nr"
_CAST = "torch:ops.aten._to_copy.default"

TRACING = Feature(
    "operator tracing, which watches fp16's range and finds hidden overflows",
    (_DISPATCH_MODE, _DISABLE_DISPATCH_MODES, _CURRENT_NODE, _NEXT_NODE_NUMBER, _CAST),
)
HALF_WEIGHTS = Feature("half-precision weights", (_DISPATCH_MODE, _CAST))
GRAPH_CHECKS = Feature("checking that a pass can be a CUDA graph", (_DISPATCH_MODE, _CAST))
MEMORY_COUNTING = Feature(
    "measuring or limiting memory on a CPU",
    (_DISPATCH_MODE, _DISABLE_DISPATCH_MODES, "torch:ops.aten.add.Tensor._schema"),
)


class OperatorHook:
    """A context manager inside which every operator is run by ``on_operator``.

    It does the work of a ``TorchDispatchMode``, without needing that class at import time. If its
    ``feature`` is not available, operators run as usual and the hook sees none.
    """

    def __init__(self, feature: Feature) -> None:
        self._feature = feature
        self._entered: list[AbstractContextManager[object]] = []

    def on_operator(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run the operator and return its result."""
        return operator(*args, **kwargs)

    def __enter__(self) -> Self:
        mode = _dispatch_mode_class()(self) if self._feature.check() else nullcontext()
        mode.__enter__()
        self._entered.append(mode)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(*exception)


@functools.cache
def _dispatch_mode_class() -> Callable[[OperatorHook], AbstractContextManager[object]]:
    base_class = _find(_DISPATCH_MODE)

    class HookMode(base_class):  # type: ignore[misc,valid-type]
        """Hands every operator to a hook."""

        def __init__(self, hook: OperatorHook) -> None:
            super().__init__()
            self._on_operator = hook.on_operator

        def __torch_dispatch__(
            self, func: Operator, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self._on_operator(func, args, kwargs or {})

    return HookMode


def without_operator_hooks() -> AbstractContextManager[object]:
    """Return a context in which no ``OperatorHook`` or other dispatch mode sees the operators."""
    disable = _find(_DISABLE_DISPATCH_MODES)
    if disable is None:
        return nullcontext()  # no hook of ours is ever active then
    context: AbstractContextManager[object] = disable()
    return context


def is_in_place(operator: Operator) -> bool:
    """Return whether the operator writes to an argument. Needs ``MEMORY_COUNTING``."""
    return bool(operator._schema.is_mutable)


def is_cast(operator: Operator) -> bool:
    """Return whether it is the operator behind ``Tensor.to``. Needs ``TRACING``."""
    return operator is _find(_CAST)


def is_read_as_a_number(operator: Operator) -> bool:
    """Return whether it is the operator behind ``Tensor.item`` and ``bool(tensor)``."""
    return operator is _find("torch:ops.aten._local_scalar_dense.default")


def current_autograd_node() -> torch.autograd.graph.Node | None:
    """Return the node whose backward is running, or ``None`` outside one. Needs ``TRACING``."""
    node: torch.autograd.graph.Node | None = _find(_CURRENT_NODE)()
    return node


def next_autograd_node_number() -> int:
    """Return the number that autograd will give the next node that it makes. Needs ``TRACING``."""
    return int(_find(_NEXT_NODE_NUMBER)())


def autograd_node_number(node: torch.autograd.graph.Node) -> int | None:
    """Return the number that autograd gave the node, if PyTorch tells."""
    number = getattr(node, "_sequence_nr", None)
    if number is None:
        _say_going_on_without("module names for faults in the backward pass", "Node._sequence_nr")
        return None
    return int(number())


# Kernels of our own in PyTorch's dispatcher

_KEYS_AFTER = "torch:_C._dispatch_keyset_full_after"
_BACKEND_SELECT_KEY = "torch:_C.DispatchKey.BackendSelect"
_AUTOCAST_CPU_KEY = "torch:_C.DispatchKey.AutocastCPU"
_HAS_KERNEL = "torch:_C._dispatch_has_kernel_for_dispatch_key"
_DESTROY_LIBRARY = "torch:library.Library._destroy"

CPU_MATMUL_KERNELS = Feature(
    "halfstep's own CPU matmuls",
    (_KEYS_AFTER, _BACKEND_SELECT_KEY, _DESTROY_LIBRARY),
)
REHEARSAL = Feature(
    "emulating a GPU's precision on a CPU",
    (*CPU_MATMUL_KERNELS.paths, _AUTOCAST_CPU_KEY, _HAS_KERNEL),
)

# The private operators in CUDA's autocast lists. One that is missing needs no rule.
PRIVATE_FP32_OPERATORS = (
    "_upsample_nearest_exact1d",
    "_upsample_nearest_exact2d",
    "_upsample_nearest_exact3d",
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
)
PRIVATE_HALF_OPERATORS = ("_convolution",)


CUSTOM_FWD_CAST = "_cast"
"""The function in ``torch.amp.autocast_mode`` with which ``custom_fwd`` casts its inputs."""


def is_autocast_region_enabled(region: torch.autocast) -> bool:
    """Return whether the region turns autocast on, or whether that cannot be told."""
    return bool(getattr(region, "_enabled", True))


def aten_operator(name: str) -> Operator | None:
    """Return the ATen operator ``"name"`` or ``"name.overload"``, if this PyTorch has it."""
    packet, _, overload = name.partition(".")
    return _find(f"torch:ops.aten.{packet}.{overload or 'default'}")


def cpu_attention_forward() -> Operator | None:
    """Return the operator behind ``scaled_dot_product_attention`` on a CPU, if there is one."""
    return aten_operator("_scaled_dot_product_flash_attention_for_cpu")


def cpu_attention_backward() -> Operator | None:
    """Return the backward operator of ``cpu_attention_forward``, if there is one."""
    return aten_operator("_scaled_dot_product_flash_attention_for_cpu_backward")


@functools.cache
def keys_after_backend_select() -> DispatchKeys:
    """Return the keys that lead to PyTorch's own kernels. Needs ``CPU_MATMUL_KERNELS``."""
    return _find(_KEYS_AFTER)(_find(_BACKEND_SELECT_KEY))


def unregister_kernels(library: torch.library.Library) -> None:
    """Take the library's kernels out of the dispatcher at once. Needs ``CPU_MATMUL_KERNELS``."""
    _find(_DESTROY_LIBRARY)(library)


def without_cpu_autocast_key(keys: DispatchKeys) -> DispatchKeys:
    """Return the keys that pass a call on, past CPU autocast. Needs ``REHEARSAL``."""
    return keys.remove(_find(_AUTOCAST_CPU_KEY))


def has_cpu_autocast_rule(operator: Operator) -> bool:
    """Return whether CPU autocast already has a kernel for the operator. Needs ``REHEARSAL``."""
    return bool(_find(_HAS_KERNEL)(operator.name(), "AutocastCPU"))


# Devices


def cpu_has_instructions(flag: str) -> bool:
    """Return whether PyTorch finds ``"avx512_bf16"`` or ``"amx_fp16"`` on this x86 processor."""
    is_supported = _find(f"torch.cpu:_is_{flag}_supported")
    return is_supported is not None and bool(is_supported())


class RandomGenerator(Protocol):
    """The part of ``torch.Generator`` that seeding needs."""

    def manual_seed(self, seed: int, /) -> object:
        """Seed the generator."""

    def get_state(self) -> Tensor:
        """Return a copy of the generator's state."""

    def set_state(self, state: Tensor, /) -> object:
        """Restore a state from ``get_state``."""


class _PublicMpsGenerator:
    """The generator of Apple's GPU, through the public functions of ``torch.mps``."""

    manual_seed = staticmethod(torch.mps.manual_seed)
    get_state = staticmethod(torch.mps.get_rng_state)
    set_state = staticmethod(torch.mps.set_rng_state)


def mps_generator() -> RandomGenerator:
    """Return the global random generator of Apple's GPU."""
    get_generator = _find("torch.mps:_get_default_mps_generator")
    generator: RandomGenerator = _PublicMpsGenerator() if get_generator is None else get_generator()
    return generator


def abandon_capture(pool: object) -> None:
    """Tell CUDA's caching allocator that a rejected capture has stopped using ``pool``.

    It counts a pool's users, and frees none of its memory while one is left.
    """
    # The function's name depends on PyTorch's version.
    stop_allocating = _find("torch:_C._cuda_endAllocateToPool") or _find(
        "torch:_C._cuda_endAllocateCurrentStreamToPool"
    )
    if stop_allocating is None:
        return
    device_index = torch.cuda.current_device()
    try:
        stop_allocating(device_index, pool)
    except RuntimeError:
        return  # this PyTorch has cleaned up by itself, and must not count the user off twice
    release_pool = _find("torch:_C._cuda_releasePool")
    if release_pool is not None:
        release_pool(device_index, pool)


# Processes


def kill_loader_workers(iterator: object) -> None:
    """End the worker processes of a ``DataLoader``'s iterator now.

    Without the private names, PyTorch ends them when the iterator is garbage-collected.
    """
    workers = list(getattr(iterator, "_workers", ()))
    shut_down = getattr(iterator, "_shutdown_workers", None)
    if shut_down is None:
        return
    shut_down()
    for worker in workers:
        worker.kill()  # one that is still loading ignores the loader's SIGTERM


def abandon_loader_workers(iterator: Any) -> None:
    """Give up a ``DataLoader``'s iterator whose worker has died, without an orderly shutdown.

    That would wait for ever on a lock that the dead worker held, or on half a message of its.
    """
    if not hasattr(iterator, "_shutdown_workers"):
        return
    iterator._shutdown = True
    stop_watching = _find("torch._C:_remove_worker_pids")
    if stop_watching and getattr(iterator, "_worker_pids_set", False):
        stop_watching(id(iterator))
        iterator._worker_pids_set = False
    if hasattr(iterator, "_pin_memory_thread_done_event"):
        iterator._pin_memory_thread_done_event.set()
    for queue in getattr(iterator, "_index_queues", ()):
        queue.cancel_join_thread()
    for worker in getattr(iterator, "_workers", ()):
        worker.kill()


def forget_persistent_workers(loader: Any) -> None:
    """Make a ``DataLoader`` start new workers, once its persistent ones have been ended."""
    if isinstance(loader, torch.utils.data.DataLoader):
        loader._iterator = None


def iterates_as_a_data_loader(loader: object) -> bool:
    """Return whether this is PyTorch's or torchdata's loader, with no iteration of its own."""
    if not isinstance(loader, torch.utils.data.DataLoader):
        return False
    methods = (getattr(type(loader), name, None) for name in ("__iter__", "_get_iterator"))
    modules = (getattr(method, "__module__", "torch.") for method in methods)
    return all(module.startswith(("torch.", "torchdata.")) for module in modules)


def cpu_backend(group: "torch.distributed.ProcessGroup") -> object:
    """Return the object that owns the group's gloo threads, or ``None`` if PyTorch hides it."""
    get_backend = getattr(group, "_get_backend", None)
    return None if get_backend is None else get_backend(torch.device("cpu"))


def rendezvous_store() -> KeyValueStore | None:
    """Return the key-value store of the default process group, or ``None`` if PyTorch hides it."""
    get_store = _find("torch.distributed.distributed_c10d:_get_default_store")
    return None if get_store is None else get_store()


class Torchrun(NamedTuple):
    """The parts of ``torchrun`` that start local processes and report how they ended."""

    run: ModuleType
    """``torch.distributed.run``, with ``parse_args`` and ``run``."""
    SignalException: type[Any]
    """Raised in the launcher by a signal, whose number is in ``sigval``."""
    ChildFailedError: type[Any]
    """Raised when a process has failed. ``failures`` maps ranks to how they ended."""


_SIGNAL_EXCEPTION = "torch.distributed.elastic.multiprocessing.api:SignalException"
_CHILD_FAILED_ERROR = "torch.distributed.elastic.multiprocessing.errors:ChildFailedError"

LAUNCHING = Feature(
    "starting several processes",
    (
        "torch.distributed.run:parse_args",
        "torch.distributed.run:run",
        _SIGNAL_EXCEPTION,
        _CHILD_FAILED_ERROR,
    ),
)


def torchrun() -> Torchrun:
    """Return the parts of ``torchrun``, or raise a ``UsageError`` if one is missing."""
    LAUNCHING.require("Pass --devices 1, or start halfstep with the torchrun command")
    return Torchrun(
        run=importlib.import_module("torch.distributed.run"),
        SignalException=_find(_SIGNAL_EXCEPTION),
        ChildFailedError=_find(_CHILD_FAILED_ERROR),
    )
