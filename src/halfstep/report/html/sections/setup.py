"""What a run was made with: the command, the settings, the versions and the hardware."""

from typing import Any

from halfstep.report.analysis import phrases
from halfstep.report.analysis.record import Record
from halfstep.report.html.markup import Html, card, facts, grid, tag


def _shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "yes" if value else ""
    if isinstance(value, list):
        return " ".join(map(str, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def settings(run: Record) -> dict[str, str]:
    """By flag, with the defaults filled in."""
    flags = {"data": "data", "start_from": "--from"}
    given = {flags.get(k, "--" + k.replace("_", "-")): _shown(v) for k, v in run.options.items()}
    if not given:  # a Stepper's own folder has only what a checkpoint remembers
        given = {name: _shown(run.saved.get(name)) for name in ("seed", "memory_limit")}
    summary = run.summary
    data = f"{phrases.counted(summary.utterances, 'utterance')}, "
    return {
        "recipe": run.recipe,
        "trained parameters": f"{summary.parameters:,}" if summary.parameters else "",
        "training set": data + phrases.duration(summary.audio_seconds)
        if summary.utterances
        else "",
    } | given


def machine(run: Record) -> dict[str, str]:
    processes = run.metrics.last.get("processes", 1) if run.metrics.last else None
    found = {"device": run.saved.get("device"), "processes": processes} | run.hardware
    return {name: _shown(value) for name, value in found.items()}


def section(run: Record) -> Html | None:
    commands = [tag("pre", str(command)) for command in run.summary.commands]
    lists = {"Settings": settings(run), "Hardware and versions": machine(run)}
    return grid(
        [
            card("Command", commands, style="wide") if commands else None,
            *(card(k, facts(v.items(), "pairs")) for k, v in lists.items() if any(v.values())),
        ]
    )
