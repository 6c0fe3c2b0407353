"""Reading and writing a module's own tables. PyTorch's public iterators are too slow for a step."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from halfstep.runtime.torch_compat.lookup import find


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
    base_class = find("torch.nn.modules.dropout:_DropoutNd")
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
