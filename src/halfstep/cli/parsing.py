"""A command's dataclass as tyro's parser, with help and errors in a user's terms, not Python's."""

import dataclasses
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import tyro
from tyro.constructors import PrimitiveConstructorSpec

_NUMBERS = {int: "a whole number", float: "a number"}


def parse(name: str, kind: Any, words: Sequence[str]) -> Any:
    """The command. After its help, or a mistake's message, tyro raises ``SystemExit``."""
    hints = get_type_hints(kind, include_extras=True)
    fields = [
        (f.name, _presented(hints[f.name]), dataclasses.field(default=f.default, kw_only=f.kw_only))
        for f in dataclasses.fields(kind)
    ]
    shown = dataclasses.make_dataclass(kind.__name__, fields, bases=(kind,), frozen=True)
    markers = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
    return tyro.cli(
        shown, args=words, prog=f"halfstep {name}", description=kind.__doc__, config=markers
    )


def _presented(hint: Any) -> Any:
    notes: list[object] = [tyro.conf.arg(help_behavior_hint=_default)]
    bare = get_args(hint)[0] if get_origin(hint) is Annotated else hint
    kinds = set(get_args(bare) if get_origin(bare) in (Union, UnionType) else [bare]) - {NoneType}
    for kind in kinds if len(kinds) == 1 else ():
        if kind in _NUMBERS:
            notes.append(_one_word(kind.__name__.upper(), _number(kind)))
        elif get_origin(kind) is Literal:
            notes.append(_one_word(f"{{{','.join(get_args(kind))}}}", str, get_args(kind)))
    return Annotated[hint, *notes]


def _default(shown: str) -> str:
    """Where a flag has no value of its own, its help says what happens without it."""
    return "" if shown in ("None", "False", "") else f"(default: {shown})"


def _number(kind: type) -> Callable[[str], object]:
    def read(word: str) -> object:
        try:
            return kind(word)
        except ValueError:
            raise ValueError(f"it takes {_NUMBERS[kind]}, not {word!r}.") from None

    return read


def _one_word(
    metavar: str, read: Callable[[str], object], choices: tuple[str, ...] | None = None
) -> PrimitiveConstructorSpec[object]:
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar=metavar,
        instance_from_str=lambda words: read(words[0]),
        is_instance=lambda _: True,
        str_from_instance=lambda value: [str(value)],
        choices=choices,
    )
