"""Parsing a command line with tyro, by the flags' declarations."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Iterable, Sequence
from types import GenericAlias
from typing import Annotated, Any

import tyro
from tyro.constructors import PrimitiveConstructorSpec

from halfstep.cli import config_file, grammar
from halfstep.commands.shared.command import Command, Invocation, foreign_flag_error
from halfstep.engine.options import RunOptions
from halfstep.runtime import flags
from halfstep.runtime.errors import UsageError
from halfstep.runtime.flags import Flag
from halfstep.runtime.system.console import say

_NUMBERS = {int: "a whole number", float: "a number"}
_MISSPELLING_SIMILARITY = 0.8
_TYRO_SETTINGS = (
    tyro.conf.FlagCreatePairsOff,
    tyro.conf.DisallowNone,
    tyro.conf.OmitArgPrefixes,
)

_Field = tuple[str, Any, Any]
"""As ``dataclasses.make_dataclass`` takes it: a name, an annotation and a field."""


def parse(command: type[Command], words: Sequence[str]) -> tuple[Command, Invocation]:
    """Parse the words that follow a command's name.

    Raises:
        SystemExit: After the help, or after tyro's message about a mistake.
    """
    recipe = grammar.recipe_in(command, words)
    declarations = grammar.flags_of(command, recipe)
    known = grammar.flags_of_any_recipe(command) | declarations
    end_of_flags = words.index("--") if "--" in words else len(words)
    from_file = config_file.words_from(known, words)
    all_words = [*words[:end_of_flags], *from_file, *words[end_of_flags:]]
    if recipe:
        foreign = [flag for name, flag in known.items() if name not in declarations]
        all_words = _without_foreign_flags(command, recipe, foreign, all_words)

    all_words = grammar.spelled_out(declarations.values(), all_words)
    _refuse_unknown_flags(command, recipe, list(declarations.values()), all_words)
    hint = _hint(declarations.values(), all_words)
    try:
        values = _given_values(command, declarations.values(), all_words)
    except SystemExit as stop:
        if stop.code and hint:
            raise UsageError(hint) from None
        raise
    if hint and "data" in declarations and not values.get("data"):
        say(hint)

    own = flags.declared(command)
    own_values = {name: value for name, value in values.items() if name in own}
    recipe_values = {name: value for name, value in values.items() if name not in own}
    return command(**own_values), Invocation(command, [command.name, *words], recipe_values)


def _without_foreign_flags(
    command: type[Command], recipe: str, foreign: Sequence[Flag], words: list[str]
) -> list[str]:
    """Refuse other recipes' flags. An empty one, as a script's unset variable gives, is dropped."""
    for flag in foreign:
        places = [at for at, word in enumerate(words) if _is_spelling_of(flag, word)]
        if "--" in words:
            places = [at for at in places if at < words.index("--")]
        for at in reversed(places):
            _, equals_sign, attached = words[at].partition("=")
            following = [] if equals_sign else words[at + 1 : at + 2]
            values = [word for word in following if not word.startswith("--")]
            if flag.is_switch or attached or any(values):
                raise foreign_flag_error(command, flag.name, recipe)
            words = words[:at] + words[at + 1 + len(values) :]
    return words


def _refuse_unknown_flags(
    command: type[Command], recipe: str | None, declarations: Sequence[Flag], words: Sequence[str]
) -> None:
    """Name an unknown flag, the one that may be meant, and the help that has the recipe's too."""
    if "--help" in words or "-h" in words:
        return
    known = [flag.spelling for flag in declarations if not flag.positional]
    for typed in grammar.scan(declarations, words).values:
        if typed in known:
            continue
        nearest = difflib.get_close_matches(typed, known, n=1, cutoff=_MISSPELLING_SIMILARITY)
        nearest += [spelling for spelling in known if typed.startswith(spelling)]
        nearest += [spelling for spelling in known if typed.removeprefix("--") in spelling]
        guess = f" Did you mean {nearest[0]}?" if nearest else ""
        program = " ".join(filter(None, ["halfstep", command.name, recipe]))
        raise UsageError(f"There is no flag {typed}.{guess} '{program} --help' lists them.")


def _is_spelling_of(flag: Flag, word: str) -> bool:
    return word.partition("=")[0].replace("_", "-") == flag.spelling


def _given_values(
    command: type[Command], declarations: Iterable[Flag], words: Sequence[str]
) -> dict[str, Any]:
    """Give the values of the flags that were typed, by field name."""
    groups = _in_groups(declarations)
    ungrouped = groups.pop(None, [])

    # tyro shows a nested dataclass as a group, under the name of its field.
    fields = [_field(declaration) for declaration in ungrouped]
    for number, (title, members) in enumerate(groups.items()):
        group = _dataclass([_field(declaration) for declaration in members])
        annotation = Annotated[group, tyro.conf.arg(name=title, help="")]  # type: ignore[valid-type]
        fields.append((f"group_{number}", annotation, dataclasses.field(default_factory=group)))
    parsed: object = tyro.cli(
        _dataclass(fields),
        args=words,
        prog=f"halfstep {command.name}",
        description=inspect.getdoc(command),
        config=_TYRO_SETTINGS,
    )

    values = {declaration.name: getattr(parsed, declaration.name) for declaration in ungrouped}
    for number in range(len(groups)):
        values |= vars(getattr(parsed, f"group_{number}"))
    return {
        name: value for name, value in values.items() if value is not None and value is not False
    }


def _in_groups(declarations: Iterable[Flag]) -> dict[str | None, list[Flag]]:
    """Group the flags by heading: the command's and the recipe's first, then those of every run."""
    groups: dict[str | None, list[Flag]] = {}
    for declaration in declarations:
        groups.setdefault(declaration.group, []).append(declaration)
    for run_flag in flags.declared(RunOptions).values():
        if run_flag.group in groups:
            groups[run_flag.group] = groups.pop(run_flag.group)  # moves it to the end
    return groups


def _dataclass(fields: list[_Field]) -> type:
    return dataclasses.make_dataclass("Flags", fields, kw_only=True, frozen=True)


def _field(declaration: Flag) -> _Field:
    """Describe a flag to tyro. One that is left out is ``None``, whatever its real default."""
    annotation: Any = declaration.value_type
    default: Any = None
    if declaration.repeats:
        annotation = GenericAlias(tuple, (annotation, ...))
    if declaration.positional:
        annotation = Annotated[annotation, tyro.conf.Positional]
        default = declaration.default
    elif declaration.is_switch or declaration.is_required:
        default = declaration.default
    else:
        annotation = annotation | None

    default_hint = _default_hint(declaration)
    notes: list[object] = [
        tyro.conf.arg(
            name=declaration.spelled,
            metavar=_metavar(declaration),
            help=declaration.help,
            help_behavior_hint=None if declaration.is_required else default_hint,
        )
    ]
    if not declaration.repeats and declaration.value_type in _NUMBERS:
        notes.append(_one_word(declaration, _number_reader(declaration.value_type)))
    elif not declaration.repeats and declaration.choices:
        notes.append(_one_word(declaration, str))
    return declaration.name, Annotated[annotation, *notes], dataclasses.field(default=default)


def _metavar(declaration: Flag) -> str:
    """Give the placeholder that the help shows for a flag's values."""
    if declaration.metavar or declaration.is_switch:
        return declaration.metavar or ""
    if declaration.choices:
        one_value = "{" + ",".join(declaration.choices) + "}"
    else:
        one_value = declaration.value_type.__name__.upper()
    return f"{one_value}..." if declaration.repeats else one_value


def _default_hint(declaration: Flag) -> str:
    """Give the help's ``(default: ...)``, or nothing for a flag whose default is no value."""
    default = declaration.default
    if declaration.is_switch or default is None or default == ():
        return ""
    if isinstance(default, tuple):
        default = " ".join(str(part) for part in default)
    return f"(default: {default})"


def _number_reader(number_type: type) -> Callable[[str], object]:
    """Make a parser of one number, whose error is in a user's terms and not in Python's."""

    def read(word: str) -> object:
        try:
            return number_type(word)
        except ValueError:
            raise ValueError(f"it takes {_NUMBERS[number_type]}, not {word!r}.") from None

    return read


def _one_word(declaration: Flag, read: Callable[[str], object]) -> PrimitiveConstructorSpec[object]:
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar=_metavar(declaration),
        instance_from_str=lambda words: read(words[0]),
        is_instance=lambda _: True,
        str_from_instance=lambda value: [str(value)],
        choices=declaration.choices or None,
    )


def _hint(declarations: Iterable[Flag], words: Sequence[str]) -> str | None:
    """Give the likely cause of a mistake that the parser would not name."""
    declarations = list(declarations)
    scanned = grammar.scan(declarations, words)
    if words and words[0].startswith("-"):
        for declaration in declarations:
            if declaration.repeats and len(scanned.values.get(declaration.spelling, ())) > 1:
                return (
                    f"{declaration.spelling} takes all the words after it. Put it after the "
                    "command's own arguments."
                )
    for declaration in declarations:
        value = scanned.value_of(declaration.spelling)
        if value and declaration.choices and value not in declaration.choices:
            return f"{declaration.spelling}: {declaration.help}"  # it says what each is for
    positionals = [declaration for declaration in declarations if declaration.positional]
    ends_with_text = bool(positionals) and positionals[-1].metavar == "TEXT"
    if ends_with_text and len(scanned.positionals) > len(positionals):
        return "Put the text in quotes."
    return None
