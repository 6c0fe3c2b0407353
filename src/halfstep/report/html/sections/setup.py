"""What a run was made with: the command, the settings, the versions and the hardware."""

from collections.abc import Mapping
from dataclasses import dataclass

from halfstep.report.analysis import phrases
from halfstep.report.analysis.record import Record

_IRREGULAR_FLAGS = {"data": "data", "start_from": "--from"}
_SETTINGS_IN_A_CHECKPOINT = ("seed", "memory_limit")


@dataclass(frozen=True, kw_only=True)
class SetupView:
    """The section "Setup". Its dictionaries hold only the names that have a value."""

    commands: list[str]
    settings: dict[str, str]
    machine: dict[str, str]


def view(run: Record) -> SetupView | None:
    """Return the section, unless nothing is known about how the run was made."""
    setup = SetupView(
        commands=[str(command) for command in run.summary.commands],
        settings=settings(run),
        machine=machine(run),
    )
    return setup if setup.commands or setup.settings or setup.machine else None


def settings(run: Record) -> dict[str, str]:
    """Describe the run's recipe, sizes and options, the last by flag and with their defaults.

    Any option is shown, whether halfstep or a user's recipe declares it. One that is not set is
    left out, so it does not matter whether ``config.json`` lists the flags of other recipes.
    """
    summary = run.summary
    values: dict[str, object] = {"recipe": run.recipe}
    if summary.parameters:
        values["trained parameters"] = f"{summary.parameters:,}"
    if summary.utterances:
        examples = phrases.counted(summary.utterances, "example")
        values["training set"] = f"{examples}, {phrases.duration(summary.audio_seconds)}"

    if run.options:
        values |= {_flag(name): value for name, value in run.options.items()}
    else:  # a Stepper's own folder has only what a checkpoint remembers
        values |= {name: run.checkpoint_state.get(name) for name in _SETTINGS_IN_A_CHECKPOINT}
    return _as_texts(values)


def machine(run: Record) -> dict[str, str]:
    """Describe the hardware, the number of processes and the versions."""
    last_step = run.metrics.last
    values = {
        "device": run.checkpoint_state.get("device"),
        "processes": last_step.get("processes", 1) if last_step else None,
    }
    return _as_texts(values | run.hardware)


def _flag(option: str) -> str:
    return _IRREGULAR_FLAGS.get(option, "--" + option.replace("_", "-"))


def _as_texts(values: Mapping[str, object]) -> dict[str, str]:
    texts = {name: _as_text(value) for name, value in values.items()}
    return {name: text for name, text in texts.items() if text}


def _as_text(value: object) -> str:
    """Write a value as on a command line. The text is empty if it is not set."""
    if value is None or value is False:
        return ""
    if value is True:
        return "yes"
    if isinstance(value, list):
        return " ".join(map(str, value))
    if isinstance(value, dict):  # by optimizer
        return ", ".join(f"{name}: {_as_text(part)}" for name, part in value.items())
    if isinstance(value, float):
        return f"{value:g}"
    return str(value)
