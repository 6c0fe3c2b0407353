"""What is checked of a ``Stepper``'s arguments before the first step."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from halfstep.engine.step.optimizers import by_name, describe, parameters_of
from halfstep.precision import scaling
from halfstep.runtime.errors import UsageError


def require_unwrapped(model: nn.Module) -> None:
    """Refuse a model in one of PyTorch's wrappers for data parallelism."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise UsageError("Pass the model without its wrapper: Stepper shares gradients itself.")


def require_settings(loss_scale: float, hooks: list[Any], rollbacks: int, run_dir: object) -> None:
    """Refuse a loss scale, update hooks or rollbacks that cannot work."""
    if not scaling.FLOOR <= loss_scale < 2.0**127:
        raise UsageError(f"loss_scale must be from 1 to 2**126, not {loss_scale}.")
    if not all(hook is None or callable(hook) for hook in hooks):
        raise UsageError("before_update and after_update must be functions of no arguments.")
    if rollbacks and run_dir is None:
        raise UsageError("Rolling back needs checkpoints, so give a run_dir too.")


def require_matching(model: nn.Module, optimizer: Any, loss_fn: Any) -> None:
    """Refuse optimizers and losses that do not pair up, or that could not make a step."""
    if isinstance(optimizer, list | tuple) or isinstance(loss_fn, list | tuple):
        raise UsageError(
            "Give several optimizers and their losses by name, as in "
            "{'d': opt_d, 'g': opt_g} and {'d': d_loss, 'g': g_loss}."
        )
    if isinstance(optimizer, Mapping) or isinstance(loss_fn, Mapping):
        _require_same_names(optimizer, loss_fn)
    optimizers = by_name(optimizer)
    for name, member in optimizers.items():
        _require_optimizer(name, member)
        if isinstance(loss_fn, Mapping) and not callable(loss_fn[name]):
            raise UsageError(
                f"Give a function of the model and a batch as {describe(name, 'loss')}, "
                f"not a {type(loss_fn[name]).__name__}."
            )
    if len(optimizers) > 1:
        _require_disjoint(model, optimizers)


def _require_same_names(optimizer: Any, loss_fn: Any) -> None:
    if not isinstance(loss_fn, Mapping):
        raise UsageError(
            f"Each of the optimizers {list(optimizer)} needs a loss of its own: give the losses as "
            "a dict with the same keys. For one loss, use one optimizer with parameter groups."
        )
    if not isinstance(optimizer, Mapping):
        raise UsageError(
            f"Each of the losses {list(loss_fn)} needs an optimizer of its own: give the "
            "optimizers as a dict with the same keys. To report the terms of one loss, return "
            "(loss, {'name': term})."
        )
    if not optimizer or not all(name and isinstance(name, str) for name in optimizer):
        raise UsageError(f"Name each optimizer by a string, as in 'g', not {list(optimizer)}.")
    if optimizer.keys() != loss_fn.keys():
        raise UsageError(
            f"The optimizers are named {list(optimizer)} and the losses {list(loss_fn)}. "
            "Give both the same keys."
        )


def _require_optimizer(name: str, optimizer: Any) -> None:
    kind = type(optimizer).__name__
    if not hasattr(optimizer, "param_groups") or not callable(getattr(optimizer, "step", None)):
        raise UsageError(f"Give a torch.optim.Optimizer as {describe(name)}, not a {kind}.")
    # The class's method, since a scheduler puts a wrapper with a false signature on the instance.
    step = getattr(type(optimizer), "step", None)
    if step is not None and not _takes(step, optimizer):
        raise UsageError(
            f"{kind}.step needs arguments, such as a closure, and halfstep calls it with none. "
            "Use another optimizer."
        )


def _require_disjoint(model: nn.Module, optimizers: Mapping[str, Optimizer]) -> None:
    names: dict[Tensor, str] = {weight: f"'{name}'" for name, weight in model.named_parameters()}
    owners: dict[Tensor, str] = {}
    for name, optimizer in optimizers.items():
        for parameter in parameters_of(optimizer):
            owner = owners.setdefault(parameter, name)
            if owner != name:
                raise UsageError(
                    f"The optimizers '{owner}' and '{name}' share the parameter "
                    f"{names.get(parameter, 'of a loss')}, which a step would update twice. "
                    "Give each parameter to one of them."
                )


def require_scheduler(name: str, scheduler: Any) -> None:
    """Refuse a scheduler that could not be advanced after an update."""
    if scheduler is None:
        return
    if isinstance(scheduler, ReduceLROnPlateau):
        raise UsageError(
            "ReduceLROnPlateau needs a validation score, so step it yourself after validating, "
            "and pass it in keep={'plateau': ...}, with scheduler=None."
        )
    step = getattr(scheduler, "step", None)
    if callable(scheduler):
        problem = None if _takes(scheduler, 0) else "cannot be called with the step number alone"
    elif not callable(step):
        problem = "has no step()"
    else:
        problem = None if _takes(step) else "has a step() that needs arguments"
    if problem:
        raise UsageError(
            f"{type(scheduler).__name__}, given as {describe(name, 'scheduler')}, {problem}. Give "
            "a PyTorch scheduler, or a function from the step number to a factor on the learning "
            "rate. Or pass scheduler=None, and advance it yourself."
        )


def _takes(function: Callable[..., Any], *arguments: Any) -> bool:
    """Return false if the function is known not to accept just these arguments."""
    try:
        signature = inspect.signature(function, follow_wrapped=True)
    except (TypeError, ValueError):  # as for some built-in functions
        return True
    try:
        signature.bind(*arguments)
    except TypeError:
        return False
    return True
