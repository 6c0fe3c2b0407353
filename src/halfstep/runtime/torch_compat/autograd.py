"""Autograd's records: tensors' versions, the bases of views, and hooks on saved tensors."""

from collections.abc import Callable, Iterable

from torch import Tensor

from halfstep.runtime.torch_compat.lookup import Feature, find

_TOP_SAVED_TENSOR_HOOKS = "torch:_C._autograd._top_saved_tensors_default_hooks"

MODEL_SHARDING = Feature(
    "sharding a model",
    (
        "torch.distributed.fsdp:FSDPModule.set_unshard_in_backward",
        "torch:Tensor._version",
        "torch:Tensor._base",
    ),
)


def tensor_version(tensor: Tensor) -> int | None:
    """Return a number that grows whenever the tensor is changed in place, if PyTorch has one."""
    return getattr(tensor, "_version", None)


def tensor_versions(tensors: Iterable[Tensor]) -> list[int | None]:
    """Return ``tensor_version`` of each, without a call for each."""
    return [getattr(tensor, "_version", None) for tensor in tensors]


def version_of(tensor: Tensor) -> int:
    """Return how often the tensor has been changed in place. Needs ``MODEL_SHARDING``."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this is a view of, or else itself. Needs ``MODEL_SHARDING``."""
    return tensor if tensor._base is None else tensor._base


def current_pack_hook() -> Callable[[Tensor], object] | None:
    """Return the first function of the ``saved_tensors_hooks`` in force, if that can be told."""
    top_hooks = find(_TOP_SAVED_TENSOR_HOOKS)
    hooks = top_hooks and top_hooks(True)
    return hooks[0] if hooks else None
