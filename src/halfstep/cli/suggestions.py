"""What can come next on a command line, read from the commands' dataclasses."""

import ast
import dataclasses
import functools
import inspect
import itertools
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import Positional, Suppress

from halfstep.engine.options import flag

Words = dict[str, str]
"""With what each one means."""

_POSITIONAL, _SUPPRESSED = (
    typing.get_args(marked)[1] for marked in (Positional[str], Suppress[str])
)


@dataclass(frozen=True)
class _Argument:
    flag: str | None
    """A positional argument has none."""
    help: str
    types: tuple[Any, ...]
    """All that its annotation is made of."""

    @property
    def is_switch(self) -> bool:
        return bool in self.types

    @property
    def repeats(self) -> bool:
        return ... in self.types

    def values(self, typed: str) -> Words | None:
        literals = [part for part in self.types if typing.get_origin(part) is Literal]
        choices = [str(value) for literal in literals for value in typing.get_args(literal)]
        if str in self.types and not choices:
            choices = _listed_in(self.help)
        found = {choice: "" for choice in choices if choice.startswith(typed)}
        may_be_file = Path in self.types or str in self.types
        return None if may_be_file and not found else found


def suggest(commands: Mapping[str, Any], words: Sequence[str]) -> Words | None:
    """What the last of ``words`` can become, or ``None`` if it is a file's name."""
    *before, typed = words or [""]
    if not before:
        names = {name: _gist(kind.__doc__) for name, kind in commands.items()}
        flags = {"--help": "List the commands", "--version": "Print the version"}
        return _starting(flags if typed.startswith("-") else names, typed)
    if before[0] not in commands:
        return {}
    arguments = _arguments(commands[before[0]])
    if typed.startswith("--") and "=" in typed:
        name, typed = typed.split("=", 1)
        before.append(name)
    if not typed.startswith("-") and (next_one := _awaited(arguments, before[1:])):
        return next_one.values(typed)
    unused = {a.flag: _gist(a.help) for a in arguments if a.flag and a.flag not in before}
    return _starting(unused | {"--help": "Describe the command"}, typed)


def _starting(words: Words, typed: str) -> Words:
    return {word: meaning for word, meaning in words.items() if word.startswith(typed)}


def _awaited(arguments: Sequence[_Argument], given: Sequence[str]) -> _Argument | None:
    """The argument that a value after ``given`` would belong to."""
    positionals = [argument for argument in arguments if not argument.flag]
    takers = {a.flag: a for a in arguments if a.flag and not a.is_switch}
    taker = None
    for word in given:
        if word.startswith("--"):
            taker = takers.get(word.replace("_", "-"))
        elif taker:
            taker = taker if taker.repeats else None
        elif positionals and not positionals[0].repeats:
            del positionals[0]
    return taker or next(iter(positionals), None)


def _arguments(command: Any) -> list[_Argument]:
    hints, found = typing.get_type_hints(command, include_extras=True), []
    helps = {k: v for base in reversed(command.__mro__[:-1]) for k, v in _helps(base).items()}
    for field in dataclasses.fields(command):
        types = tuple(_parts(hints[field.name]))
        if any(part is _SUPPRESSED for part in types):
            continue
        renamed = next((part.name for part in types if getattr(part, "name", None)), None)
        name = flag(renamed if isinstance(renamed, str) else field.name)
        is_positional = any(part is _POSITIONAL for part in types)
        found.append(_Argument(None if is_positional else name, helps.get(field.name, ""), types))
    return found


def _parts(annotation: Any) -> Iterator[Any]:
    if typing.get_origin(annotation) is not Annotated:
        yield annotation
    for part in typing.get_args(annotation):
        yield from _parts(part)


def _helps(kind: type) -> dict[str, str]:
    """The docstrings under a class's fields, which Python does not keep."""
    body = _classes(inspect.getfile(kind)).get(kind.__name__, [])
    return {
        ast.unparse(field.target): str(below.value.value)
        for field, below in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
        if isinstance(below.value, ast.Constant)
    }


@functools.cache
def _classes(file: str) -> dict[str, list[ast.stmt]]:
    tree = ast.parse(Path(file).read_bytes())
    return {node.name: node.body for node in tree.body if isinstance(node, ast.ClassDef)}


def _gist(text: str) -> str:
    """The first sentence, on one line."""
    return re.split(r"\.(?: |$)", " ".join(text.split()))[0]


def _listed_in(text: str) -> list[str]:
    """The names in a help such as "cpu, cuda or cuda:N". Their own tables would import torch."""
    items = re.split(", or |, | or ", _gist(text).split(": ", 1)[-1])
    return list(itertools.takewhile(re.compile(r"[a-z][\w-]*").fullmatch, items))
