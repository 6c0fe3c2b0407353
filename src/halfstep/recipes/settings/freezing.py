"""``--freeze``: finding modules and parameters by pattern, and taking them out of training."""

import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from types import MethodType

from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.engine.step import optimizers
from halfstep.engine.step.optimizers import OneOrNamed
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

_MOST_NAMED = 12
_MOST_OFFERED = 40


def freeze(model: nn.Module, patterns: Sequence[str]) -> set[Tensor]:
    """Stop the gradients of what the patterns match, and its batch norms' running statistics.

    It returns the parameters that match.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    norms = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if getattr(module, "track_running_stats", False)
    }
    frozen: set[Tensor] = set()
    held_norms = set()
    for pattern in patterns:
        matches = _matches(pattern, [*parameters, *norms])
        if not matches:
            raise UsageError(
                f"--freeze '{pattern}' matches nothing. The model has {_outline(parameters)}. A "
                "pattern names a module or a parameter, and may have *, ? and [0-3]."
            )
        matched = {parameters[name] for name in matches if name in parameters}
        held_norms |= {norms[name] for name in matches if name in norms}
        frozen |= matched
        roots = _listed(list(dict.fromkeys(matches.values())))
        size = sum(parameter.numel() for parameter in matched)
        say(f"--freeze '{pattern}' freezes {size:,} parameters: {roots}.")

    for parameter in frozen:
        parameter.requires_grad_(False)
    for norm in norms.values():
        own = set(norm.parameters())
        if own and own <= frozen:
            held_norms.add(norm)
    for norm in held_norms:
        norm.eval()
        norm.train = MethodType(_stay_in_evaluation_mode, norm)
    if held_norms:
        say(f"{len(held_norms)} frozen batch norm(s) use their running statistics, and keep them.")
    return frozen


def covers(model: nn.Module, patterns: Sequence[str], part: str) -> bool:
    """Tell whether the patterns would freeze all parameters of one of the model's modules."""
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    matched = {name for pattern in patterns for name in _matches(pattern, names)}
    return all(name in matched for name in names if part in _paths_to(name))


def take_out_of(optimizer: OneOrNamed, frozen: Collection[Tensor]) -> None:
    """Remove parameters from the optimizers, with their state."""
    for name, one in optimizers.by_name(optimizer).items():
        _take_out(one, frozen)
        if not any(parameter.requires_grad for parameter in optimizers.parameters_of(one)):
            raise UsageError(
                f"--freeze leaves {optimizers.describe(name)} nothing to train. Freeze less."
            )


def _take_out(optimizer: Optimizer, frozen: Collection[Tensor]) -> None:
    for group in optimizer.param_groups:
        stays = [parameter not in frozen for parameter in group["params"]]
        for key in group.keys() & {"params", "param_names"}:
            group[key] = [value for value, kept in zip(group[key], stays, strict=True) if kept]
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    state = optimizers.state_of(optimizer)
    for parameter in frozen:
        state.pop(parameter, None)


def _stay_in_evaluation_mode(norm: nn.Module, mode: bool = True) -> nn.Module:
    return norm


def _matches(pattern: str, names: Iterable[str]) -> dict[str, str]:
    """Give each name that matches or is inside a match, with the outermost name that does.

    A pattern that matches nothing from the model's root is tried at every depth.
    """
    pattern = pattern.removesuffix(".")
    for tried in (pattern, f"*.{pattern}"):
        matches = {}
        for name in names:
            root = next((path for path in _paths_to(name) if fnmatchcase(path, tried)), None)
            if root:
                matches[name] = root
        if matches:
            break
    return matches


def _paths_to(name: str) -> list[str]:
    """Give ``a``, ``a.b`` and ``a.b.c`` for ``a.b.c``."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]


def _outline(names: Collection[str]) -> str:
    """List a model's parts as deeply as a message has room for, with numbers as ``*``."""
    paths = [_paths_to(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)) for name in names]
    outline: list[str] = []
    for depth in range(max(map(len, paths))):
        deeper = list(dict.fromkeys(own[min(depth, len(own) - 1)] for own in paths))
        if outline and len(deeper) > _MOST_OFFERED:
            break
        outline = deeper
    return ", ".join(outline)


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
