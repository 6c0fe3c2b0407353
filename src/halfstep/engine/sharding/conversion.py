"""Turning a whole model into a sharded one, a unit at a time, as it may not fit the device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.engine.sharding import row_updates
from halfstep.engine.sharding.units import Unit, can_shard, plan_units
from halfstep.runtime import row_shards, torch_compat, trees
from halfstep.runtime.distributed import World
from halfstep.runtime.errors import UsageError, first_line


def obstacle_in(model: nn.Module) -> str | None:
    """Say why the model cannot be sharded, if it cannot."""
    if not torch_compat.MODEL_SHARDING.is_available():
        return f"PyTorch {torch.__version__} lacks what halfstep needs for it"
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            return f"module '{name}' is TorchScript"
        if getattr(module, "sparse", False) is True:
            return f"module '{name}' has sparse gradients"
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            return f"module '{name}' changes its weight in its forward pass (max_norm)"
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter:
            return f"parameter '{name}' is a {type(parameter).__name__}"
    if len(_trained_dtypes(model)) > 1:
        return "its trained parameters have several dtypes"
    if not any(map(can_shard, model.parameters())):
        return "it has no parameter with rows to divide"
    return None


def shard_model(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    world: World,
    device: torch.device,
    lend: Callable[[Tensor], Tensor],
) -> tuple[dict[int, Unit], list[list[nn.Parameter]]]:
    """Shard rank 0's weights, in place. Return the units, and the model's new parameters by unit.

    Unit 0, which has all that is outside of the blocks, may be missing. ``lend`` gives what
    stands for a new parameter at the moment. All processes must call this.
    """
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh(device.type, (world.size,))
    trained_dtype = next(iter(_trained_dtypes(model)), torch.float32)
    groups = plan_units(model)
    units = {}
    sharded: dict[Tensor, nn.Parameter] = {}
    for number, group in enumerate(groups):
        if not group:
            continue
        values = [parameter.detach().to(device).contiguous() for parameter in group]
        world.broadcast(values)  # COLLECTIVE
        units[number] = Unit(values, trained_dtype, mesh, device)  # COLLECTIVE
        for parameter, shard in zip(group, units[number].shards, strict=True):
            sharded[parameter] = nn.Parameter(shard.detach(), parameter.requires_grad)
            _replace(parameter, partial(lend, sharded[parameter]))
    _check_reduction(min(units.values(), key=lambda unit: unit.whole_bytes), world)

    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in sharded:
                setattr(module, name, sharded[parameter])
            else:
                parameter.data = parameter.data.to(device)
        for name, buffer in list(torch_compat.own_buffers(module).items()):
            if buffer is not None:
                torch_compat.set_buffer(module, name, buffer.to(device))
        if torch_compat.own_parameters([module]):
            module.register_load_state_dict_pre_hook(_shard_saved_weights)
    row_updates.adopt(optimizer, sharded)
    return units, [[sharded[parameter] for parameter in group] for group in groups]


def _trained_dtypes(model: nn.Module) -> set[torch.dtype]:
    return {p.dtype for p in model.parameters() if p.requires_grad and can_shard(p)}


class _Replaced(nn.Parameter):
    """A parameter whose place a sharded one has taken, for any code that still refers to it.

    A teacher may share it, or an average of the weights. It stands for the new one in every call.
    """

    current: Callable[[], Tensor]

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def resolve(tensor: Tensor) -> Tensor:
            return tensor.current() if isinstance(tensor, _Replaced) else tensor

        args, kwargs = trees.map_tensors(resolve, (args, kwargs or {}))
        return function(*args, **kwargs)


def _replace(parameter: nn.Parameter, current: Callable[[], Tensor]) -> None:
    parameter.grad = None
    parameter.data = parameter.new_empty(0)
    vars(parameter)["current"] = current
    parameter.__class__ = _Replaced


def _check_reduction(unit: Unit, world: World) -> None:
    """Have FSDP2 average known gradients, since its versions and backends differ."""
    is_used = [shard.requires_grad for shard in unit.shards]
    gradients: list[Tensor | None] = [
        torch.full(shard.shape, 2.0 * world.rank, dtype=shard.dtype, device=shard.device)
        for shard in unit.shards
    ]
    problem = None
    try:
        for rows, used in zip(unit.reduce(gradients, is_used), is_used, strict=True):  # COLLECTIVE
            if used and (rows is None or not torch.allclose(rows, rows.new_tensor(world.size - 1))):
                problem = "its result is wrong"
    except (RuntimeError, ValueError, AssertionError) as error:
        problem = first_line(error)
    if problem:
        raise UsageError(
            f"FSDP2 in PyTorch {torch.__version__} cannot reduce gradients here ({problem}). "
            "Use --shard optimizer, or a newer PyTorch."
        )


def _shard_saved_weights(module: nn.Module, saved: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let ``load_state_dict`` take whole tensors, of which each process copies its own rows."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        value = saved.get(prefix + name)
        is_whole = isinstance(value, Tensor) and not row_shards.is_sharded(value)
        if row_shards.is_sharded(parameter) and is_whole and value.shape == parameter.shape:  # type: ignore[union-attr]
            saved[prefix + name] = row_shards.from_whole(value, parameter)  # type: ignore[arg-type]
