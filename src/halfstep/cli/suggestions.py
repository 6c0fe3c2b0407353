"""What can come next on a command line, by the flags' declarations."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from halfstep.cli import grammar
from halfstep.commands.shared.command import Command
from halfstep.recipes import registry
from halfstep.runtime.flags import Flag

Suggestions = dict[str, str]
"""Words, each with what it means."""


def suggest(commands: Mapping[str, type[Command]], words: Sequence[str]) -> Suggestions | None:
    """Give what the last of ``words`` can become, or ``None`` if it is a file's name."""
    *before, typed = words or [""]
    if not before:
        return _first_word(commands, typed)
    command = commands.get(before.pop(0))
    if command is None:
        return {}
    if typed.startswith("--") and "=" in typed:
        spelling, typed = typed.split("=", 1)
        before.append(spelling)

    declarations = _flags_so_far(command, before)
    scanned = grammar.scan(declarations, before)
    awaited = scanned.open_flag or _next_positional(declarations, len(scanned.positionals))
    if awaited and not typed.startswith("-"):
        return _values(awaited, typed)
    unused = {
        flag.spelling: _first_sentence(flag.help)
        for flag in declarations
        if not flag.positional and flag.spelling not in scanned.values
    }
    return _starting_with(typed, unused | {"--help": "Describe the command"})


def _first_word(commands: Mapping[str, type[Command]], typed: str) -> Suggestions:
    if typed.startswith("-"):
        return _starting_with(
            typed, {"--help": "List the commands", "--version": "Print the version"}
        )
    meanings = {name: _first_sentence(command.__doc__ or "") for name, command in commands.items()}
    return _starting_with(typed, meanings)


def _flags_so_far(command: type[Command], words: Sequence[str]) -> list[Flag]:
    """Give the flags to offer after these words.

    A user's recipe is not imported for its flags: the tab key must not run anyone's code.
    """
    recipe = grammar.recipe_in(command, words)
    if recipe in registry.BUILT_IN:
        return list(grammar.flags_of(command, recipe).values())
    declarations = grammar.flags_of(command, None)
    # A recipe's flags may be typed before the recipe.
    all_known = grammar.flags_of_any_recipe(command)
    typed = grammar.scan(all_known.values(), words).values
    declarations |= {name: flag for name, flag in all_known.items() if flag.spelling in typed}
    return list(declarations.values())


def _next_positional(declarations: Sequence[Flag], count_typed: int) -> Flag | None:
    positionals = [flag for flag in declarations if flag.positional]
    if count_typed < len(positionals):
        return positionals[count_typed]
    if positionals and positionals[-1].repeats:
        return positionals[-1]
    return None


def _values(flag: Flag, typed: str) -> Suggestions | None:
    matches = _starting_with(typed, dict.fromkeys(flag.choices or flag.suggestions, ""))
    may_be_file = flag.value_type in (Path, str)
    return None if may_be_file and not matches else matches


def _starting_with(typed: str, suggestions: Suggestions) -> Suggestions:
    return {word: meaning for word, meaning in suggestions.items() if word.startswith(typed)}


def _first_sentence(text: str) -> str:
    """Give a help text's start, on one line, for the shell to show beside a word."""
    return re.split(r"\.(?: |$)", " ".join(text.split()))[0]
