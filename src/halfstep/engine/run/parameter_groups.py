"""Which parameters an optimizer trains, by name, and the groups that were added during a run."""

from itertools import zip_longest
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

GroupNames = list[list[str | None]]
"""For each group, its parameters' names in the model. One that is outside it has none."""


def names_in(optimizer: Optimizer, model: nn.Module) -> GroupNames:
    """Name the optimizer's parameters."""
    names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    return [[names.get(weight) for weight in group["params"]] for group in optimizer.param_groups]


def first_difference(before: GroupNames, now: GroupNames) -> str | None:
    """Say where two optimizers first train different parameters. It follows "the optimizer"."""
    absent = "no parameter"
    for group_before, group_now in zip_longest(before, now, fillvalue=()):
        for was, is_now in zip_longest(_quoted(group_before), _quoted(group_now), fillvalue=absent):
            if was != is_now:
                return f"had {was} where it now has {is_now}"
    return None


def _quoted(names: Any) -> list[str]:
    return ["a parameter outside the model" if name is None else f"'{name}'" for name in names]


def add_again(
    optimizer: Optimizer, model: nn.Module, groups: GroupNames, frozen: list[str]
) -> None:
    """Add groups that the program added before a checkpoint, and unfreeze them as it had."""
    parameters = dict(model.named_parameters())
    for names in groups:
        added = {name: parameters[name] for name in names if name is not None}
        for name, parameter in added.items():
            parameter.requires_grad = name not in frozen
        optimizer.add_param_group({"params": list(added.values())})


def ignore_adding_again(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    """Let a program add these groups again to no effect, as it cannot know they are there."""
    add_param_group = optimizer.add_param_group
    present = [set(group["params"]) for group in groups]

    def add_unless_present(param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        listed = [given] if isinstance(given, Tensor) else list(given)
        if {entry[1] if isinstance(entry, tuple) else entry for entry in listed} not in present:
            param_group["params"] = listed
            add_param_group(param_group)

    vars(optimizer)["add_param_group"] = add_unless_present
