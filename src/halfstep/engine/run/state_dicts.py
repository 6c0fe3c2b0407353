"""A ``Stepper``'s own state as a dict, for frameworks that write their own checkpoints."""

import json
from collections.abc import Mapping
from typing import Any

from halfstep.checkpoint import codec, objects
from halfstep.checkpoint.objects import Stateful
from halfstep.engine.run import resume
from halfstep.engine.run.context import Run
from halfstep.engine.run.state import State
from halfstep.runtime.errors import UsageError, changed_settings_error

_FORMAT = 1


def export(run: Run, schedulers: object) -> dict[str, Any]:
    """Copy the state into text and tensors, which ``torch.load`` reads with ``weights_only``."""
    run.require_whole()
    tensors: codec.Tensors = {}
    states = {name: objects.state_of(one) for name, one in _by_name(schedulers).items()}
    try:
        content = {
            "run": codec.encode(run.state.to_json(), tensors, "run"),
            "schedulers": codec.encode(states, tensors, "scheduler"),
            "kept": run.kept.encode(tensors),
        }
    except TypeError as error:
        raise UsageError(f"Cannot make a state dict: {error}.") from None
    return {"format": _FORMAT, "state": json.dumps(content), "tensors": tensors}


def load(run: Run, saved: Mapping[str, Any], schedulers: object) -> None:
    """Go on from a result of ``export``. A state that is refused changes nothing."""
    content = _content_of(saved)
    tensors = {name: tensor.cpu() for name, tensor in saved["tensors"].items()}
    state = State.from_json(codec.decode(content["run"], tensors))
    changes = run.requested.apply_to(state) + run.kept.changes(content["kept"])
    if changes and not run.requested.accept_changes:
        raise changed_settings_error(changes[0].description)

    run.kept.load(content["kept"], tensors)
    states = codec.decode(content["schedulers"], tensors)
    for name, scheduler in _by_name(schedulers).items():
        if name in states:
            objects.load_into(scheduler, states[name], run.runner.device)
    run.is_torn = False  # the framework has loaded the weights beside it
    resume.adopt_state(run, state)
    run.log_events(state.step, [change.event() for change in changes])


def _content_of(saved: object) -> dict[str, Any]:
    not_ours = UsageError("load_state_dict needs what Stepper.state_dict() gave, whole.")
    if not isinstance(saved, Mapping) or not isinstance(saved.get("format"), int):
        raise not_ours
    if saved["format"] > _FORMAT:
        raise UsageError("This state dict is from a newer halfstep. Upgrade halfstep to load it.")
    if not isinstance(saved.get("tensors"), Mapping):
        raise not_ours
    try:
        content: dict[str, Any] = json.loads(saved["state"])
    except (KeyError, TypeError, ValueError):
        raise not_ours from None
    return content


def _by_name(schedulers: object) -> dict[str, Stateful]:
    """Pick those with state from a ``scheduler`` argument, which may give one or several."""
    named = schedulers if isinstance(schedulers, Mapping) else {"": schedulers}
    return {name: scheduler for name, scheduler in named.items() if objects.is_stateful(scheduler)}
