"""Declaring command-line flags as the fields of a dataclass.

A flag is declared once, with ``flag``. The parser, the help, shell completion, ``--config``, the
run's ``config.json`` and the checks on a resume all read that declaration.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from halfstep.runtime.errors import UsageError

OnResume = Literal["fixed", "guarded", "remembered", "free", "unsaved"]
"""What resuming a run does with a flag:

==========  =====================  ==================================
Policy      If it is left out      If it has another value
==========  =====================  ==================================
fixed       the saved value holds  refused: it would be another model
guarded     the saved value holds  refused without --accept-changes
remembered  the saved value holds  the new value holds
free        the default holds      the new value holds
unsaved     as free, and the run folder does not record it
==========  =====================  ==================================
"""

_VALUE_TYPES = (bool, int, float, str, Path)
_DECLARED: dict[type, dict[str, "Flag"]] = {}


@dataclass(frozen=True, kw_only=True)
class Flag:
    """One flag or positional argument. ``flag`` describes the attributes that it takes."""

    help: str = ""
    on_resume: OnResume = "guarded"
    group: str | None = None
    above: float | None = None
    at_least: float | None = None
    at_most: float | None = None
    suggestions: tuple[str, ...] = ()
    spelled: str | None = None
    metavar: str | None = None
    positional: bool = False
    also_for: tuple[str, ...] = ()
    set_by_source: bool = False
    may_be_hub_name: bool = False
    normalise: Callable[[Any], Any] | None = None
    when_bare: str | None = None
    gives_way: bool = False

    # These come from the dataclass field, and are filled in by `declared`.
    name: str = ""
    default: Any = None
    value_type: Any = str
    """The type of one value: one of ``_VALUE_TYPES``, or a ``Literal`` of strings."""
    repeats: bool = False
    """Whether it takes several values, and is a tuple."""

    @property
    def spelling(self) -> str:
        """The flag as it is typed, such as ``--batch-seconds``, or ``DATA`` for a positional."""
        if self.positional:
            return (self.metavar or self.name.upper()).removesuffix("...")
        return "--" + (self.spelled or self.name.replace("_", "-"))

    @property
    def is_switch(self) -> bool:
        """Whether it is typed without a value."""
        return self.value_type is bool

    @property
    def is_required(self) -> bool:
        """Whether it has no default."""
        return self.default is MISSING

    @property
    def choices(self) -> tuple[str, ...]:
        """The only values that it takes, or nothing if it takes any of its type."""
        return get_args(self.value_type)

    def check(self, value: object) -> None:
        """Raise ``UsageError`` if the value, or one of several, is outside the flag's bounds."""
        if isinstance(value, tuple):
            for part in value:
                self.check(part)
        if not isinstance(value, int | float):
            return
        if self.above is not None and not self.above < value < math.inf:
            raise UsageError(f"{self.spelling} must be more than {self.above}, not {value}.")
        if self.at_least is not None and not self.at_least <= value < math.inf:
            raise UsageError(f"{self.spelling} must be {self.at_least} or more, not {value}.")
        if self.at_most is not None and not value <= self.at_most:
            raise UsageError(f"{self.spelling} must be {self.at_most:g} or less, not {value}.")


def flag(
    default: Any = MISSING,
    *,
    help: str,
    on_resume: OnResume = "guarded",
    above: float | None = None,
    at_least: float | None = None,
    suggestions: Sequence[str] = (),
    **internal: Any,
) -> Any:
    """Declare a dataclass field as a command-line flag: ``hidden_size`` gives ``--hidden-size``.

    The field's type is ``bool``, ``int``, ``float``, ``str``, ``Path`` or a ``Literal`` of strings;
    or one of those ``| None``; or a ``tuple[..., ...]`` of one, for a flag with several values.

    Args:
        default: Its value when it is left out. That of a ``bool`` is ``False``.
        help: Its line in ``--help``.
        on_resume: What resuming a run does if it has changed. ``"fixed"`` refuses, for a flag that
            shapes the model. ``"guarded"`` asks for ``--accept-changes``. ``"remembered"`` takes
            the new value. With these three, leaving the flag out keeps the saved value. ``"free"``
            takes whatever each command says, and ``"unsaved"`` is not even recorded.
        above: A number must be finite, and more than this.
        at_least: A number must be finite, and this or more.
        suggestions: Values for shell completion to offer. Others are allowed too.
        internal: Not public. For halfstep's own flags:

            - ``group`` is its heading in the help;
            - ``at_most`` bounds a number that would overflow, or exhaust the machine;
            - ``spelled``, ``metavar`` and ``positional`` say how it is typed;
            - ``also_for`` names the commands that take a recipe's flag, beside those that train;
            - ``set_by_source`` makes ``saved.starting_point`` refuse it beside ``--from``;
            - ``may_be_hub_name`` means that a path that does not exist names a model on the hub;
            - ``normalise`` gives the value to store, which must mean the same in any folder;
            - ``when_bare`` is the value of a number's flag that is typed without one;
            - ``gives_way`` means that a subclass's field of this name is another flag altogether.
    """
    if on_resume not in get_args(OnResume):
        raise UsageError(f"on_resume must be one of {get_args(OnResume)}, not {on_resume!r}.")
    declaration = Flag(
        help=help,
        on_resume=on_resume,
        above=above,
        at_least=at_least,
        suggestions=tuple(suggestions),
        **internal,
    )
    return dataclasses.field(default=default, metadata={Flag: declaration})


def argument(metavar: str, *, help: str, **settings: Any) -> Any:
    """Declare a dataclass field as a positional argument, shown as ``metavar``."""
    return flag(help=help, positional=True, metavar=metavar, **settings)


@dataclass(frozen=True, kw_only=True)
class Flags:
    """The base of dataclasses whose fields are flags. It checks the values' bounds."""

    def __post_init__(self) -> None:
        # A user's subclass may have fields of any type that are not flags, so no type is read here.
        for field in dataclasses.fields(self):
            _declaration_of(type(self), field.name).check(getattr(self, field.name))


def declared(owner: type[Flags]) -> dict[str, Flag]:
    """Give the flags of a subclass of ``Flags``, its bases' first, by field name."""
    if owner not in _DECLARED:
        _DECLARED[owner] = _read_fields(owner)
    return _DECLARED[owner]


def _read_fields(owner: type[Flags]) -> dict[str, Flag]:
    try:
        annotations = get_type_hints(owner)
    except NameError as error:
        raise UsageError(f"Cannot read the types of {owner.__name__}'s flags: {error}.") from None
    declarations = {}
    for field in dataclasses.fields(owner):
        value_type, repeats = _read_annotation(annotations[field.name])
        declaration = replace(
            _declaration_of(owner, field.name),
            default=field.default,
            value_type=value_type,
            repeats=repeats,
        )
        _require_supported(owner, declaration)
        declarations[field.name] = declaration
    return declarations


def _declaration_of(owner: type[Flags], name: str) -> Flag:
    """Give a field's declaration. A subclass that only changes its default keeps its base's."""
    for base in owner.__mro__:
        field = getattr(base, "__dataclass_fields__", {}).get(name)
        if field is not None and Flag in field.metadata:
            declaration: Flag = field.metadata[Flag]
            if declaration.gives_way and field is not owner.__dataclass_fields__[name]:
                break
            return replace(declaration, name=name)
    return Flag(name=name)


def changed(values: Flags) -> dict[str, Any]:
    """Give the values that differ from their flags' defaults, by field name."""
    return {
        name: getattr(values, name)
        for name, declaration in declared(type(values)).items()
        if getattr(values, name) != declaration.default
    }


def to_words(values: Flags, given: Collection[str] = ()) -> list[str]:
    """Give the command-line words that parse to these values.

    A flag that has its default is left out, unless its field is in ``given``.
    """
    spelled_out = changed(values) | {name: getattr(values, name) for name in given}
    declarations = declared(type(values))
    positionals = []
    flags = []
    for name, value in spelled_out.items():
        declaration = declarations[name]
        parts = value if declaration.repeats else [value]
        if declaration.positional:
            positionals += [str(part) for part in parts]
        elif declaration.is_switch:
            flags.append(declaration.spelling)
        else:
            flags += [declaration.spelling, *(str(part) for part in parts)]
    return positionals + flags


def _read_annotation(annotation: Any) -> tuple[Any, bool]:
    """Give the type of one value, and whether there are several."""
    if get_origin(annotation) in (Union, UnionType):
        members = [member for member in get_args(annotation) if member is not NoneType]
        if len(members) == 1:
            annotation = members[0]
    if get_origin(annotation) is tuple and get_args(annotation)[1:] == (...,):
        return get_args(annotation)[0], True
    return annotation, False


def _require_supported(owner: type, declaration: Flag) -> None:
    where = f"{owner.__name__}.{declaration.name}"
    is_literal = get_origin(declaration.value_type) is Literal
    is_choice = is_literal and all(isinstance(choice, str) for choice in declaration.choices)
    if declaration.value_type not in _VALUE_TYPES and not is_choice:
        raise UsageError(
            f"{where} cannot be a flag. Its type must be bool, int, float, str, Path or a Literal "
            "of strings, or a tuple[T, ...] of one of those."
        )
    if declaration.is_switch and declaration.default is not False:
        raise UsageError(f"{where} is a switch, so its default must be False.")
