"""Which flags a command line can have, and how its words divide among them.

The flags depend on the recipe, which is itself a word of the line. So the line is scanned for the
recipe first, and only then parsed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from halfstep.commands.shared.command import Command
from halfstep.recipes import registry
from halfstep.runtime import flags
from halfstep.runtime.errors import UsageError
from halfstep.runtime.flags import Flag


@dataclass(frozen=True)
class Scan:
    """The words of a command line, sorted by what they belong to."""

    positionals: list[str]
    values: dict[str, list[str]]
    """The words after each flag that was typed, by its spelling."""
    open_flag: Flag | None
    """The flag that one more word would be a value of."""

    def value_of(self, spelling: str) -> str | None:
        """Give the value of a flag that takes one, if it was typed."""
        return next(iter(self.values.get(spelling, ())), None)


def flags_of(command: type[Command], recipe: str | None) -> dict[str, Flag]:
    """Give all that a command takes with a recipe, by field name, with positionals in order."""
    own = flags.declared(command)
    of_recipe = command.recipe_flags(recipe)
    clashes = sorted(own.keys() & of_recipe.keys())
    if clashes:
        raise UsageError(
            f"{recipe} declares '{clashes[0]}', which 'halfstep {command.name}' has too. Rename it."
        )
    return own | of_recipe


def flags_of_any_recipe(command: type[Command]) -> dict[str, Flag]:
    """Give all that a command takes with one built-in recipe or another, by field name."""
    declarations = flags_of(command, None)
    if command.builds_recipe:
        for recipe in registry.BUILT_IN:
            declarations = flags_of(command, recipe) | declarations
    return declarations


def scan(declarations: Iterable[Flag], words: Sequence[str]) -> Scan:
    """Sort the words without checking them. An unknown flag is taken for a switch."""
    value_takers = {flag.spelling: flag for flag in declarations if not flag.is_switch}
    positionals: list[str] = []
    values: dict[str, list[str]] = {}
    open_flag = None
    for place, word in enumerate(words):
        if word == "--":
            positionals += words[place + 1 :]
            return Scan(positionals, values, open_flag=None)
        if word.startswith("--"):
            typed, equals_sign, attached = word.partition("=")
            spelling = typed.replace("_", "-")
            values.setdefault(spelling, [])
            if equals_sign:
                values[spelling].append(attached)
            open_flag = None if equals_sign else value_takers.get(spelling)
        elif open_flag and (open_flag.when_bare is None or _is_number(word)):
            values[open_flag.spelling].append(word)
            if not open_flag.repeats:
                open_flag = None
        else:
            positionals.append(word)
            open_flag = None
    return Scan(positionals, values, open_flag)


def spelled_out(declarations: Iterable[Flag], words: Sequence[str]) -> list[str]:
    """Give a bare flag its value, and let a setting that is typed again add to its earlier values.

    The parser takes the last of a flag's occurrences, so that one gets the values of all.
    """
    by_spelling = {flag.spelling: flag for flag in declarations}
    result: list[str] = []
    for place, word in enumerate(words):
        if word == "--":
            return [*result, *words[place:]]
        spelling, equals_sign, attached = word.partition("=")
        flag = by_spelling.get(spelling.replace("_", "-"))
        following = words[place + 1] if place + 1 < len(words) else ""
        earlier = None
        if flag and flag.gives_way and flag.repeats:
            earlier = scan(by_spelling.values(), words[:place]).values.get(flag.spelling)
        if flag and flag.when_bare and not equals_sign and not _is_number(following):
            result += [word, flag.when_bare]
        elif earlier:
            result += [spelling, *earlier, *([attached] if equals_sign else [])]
        else:
            result.append(word)
    return result


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def recipe_in(command: type[Command], words: Sequence[str]) -> str | None:
    """Give the word that names the recipe whose flags the command takes. It may be misspelt."""
    if not command.builds_recipe:
        return None
    scanned = scan(flags_of_any_recipe(command).values(), words)
    declaration = flags.declared(command)["recipe"]
    if not declaration.positional:
        return scanned.value_of(declaration.spelling) or None
    if words and words[0].startswith("-"):
        # A user's own flags are still unknown, so the words before the recipe may be misread.
        for word in words:
            if ".py:" in word and Path(word.rpartition(":")[0]).is_file():
                return word
    for word in scanned.positionals:
        if word in registry.BUILT_IN or ".py:" in word:
            return word
    return next((word for word in scanned.positionals if not word.startswith("-")), None)
