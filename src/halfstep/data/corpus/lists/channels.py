"""The channels that a list names: as letters, or counted from 0 or from 1."""

from collections.abc import Collection

from halfstep.data.corpus.lists.table import Roles, Row, Table, spread
from halfstep.data.corpus.locate import AudioFinder, has_channel
from halfstep.data.corpus.reading import quote
from halfstep.data.corpus.records import BadRow
from halfstep.runtime.errors import UsageError

_BY_NAME = {"a": 0, "b": 1, "c": 2, "d": 3, "l": 0, "r": 1, "left": 0, "right": 1}
_ALL = ("", "average", "mix", "both", "mono", "stereo")
_FIRST_NUMBER = {"channel": 0, "channel_from_0": 0, "channel_from_1": 1}


def settle(
    table: Table, roles: Roles, chosen: Collection[str], finder: AudioFinder
) -> tuple[Roles, list[str]]:
    """Give the roles with the way that channels are counted, or without them, and say why if so.

    The roles in ``chosen`` come from ``--columns``.
    """
    if "channel" not in roles:
        return roles, []
    column = roles["channel"]
    others = {role: at for role, at in roles.items() if role != "channel"}
    values = [_plain(row.cell(column)) for row in table.rows]
    numbers = {int(value) for value in values if _is_number(value)}
    named = [value for value in values if value in _BY_NAME or _is_number(value)]
    paths = [finder.locate(str(row.cell(roles["path"]))) for row in spread(table.rows)]
    if "channel" not in chosen:
        # Such as the channels of a video site, or a call that has been split into two files.
        if len(named) <= sum(1 for value in values if value not in _ALL) / 2:
            return others, []
        if not any(has_channel(path, 1) for path in paths):
            return others, ["Its audio has one channel, so there is none to choose."]

    if not numbers:
        return roles, []
    if 0 in numbers:
        return others | {"channel_from_0": column}, []
    if not any(has_channel(path, max(numbers)) for path in paths):
        return others | {"channel_from_1": column}, []
    if table.is_json:  # as NeMo and Lhotse count
        return others | {"channel_from_0": column}, []
    label = table.label(column)
    raise UsageError(
        f"Channel {min(numbers)} in {table.name} may be counted from 0 or from 1. Give --columns "
        f"channel_from_0={label} or --columns channel_from_1={label}."
    )


def channel_of(row: Row, roles: Roles) -> int | None:
    """Return a row's channel, from 0, or ``None`` for all of them. It may raise ``BadRow``."""
    role = next((role for role in _FIRST_NUMBER if role in roles), None)
    if role is None:
        return None
    return channel_in(row.cell(roles[role]), role)


def channel_in(cell: object, role: str) -> int | None:
    """Return the channel in a cell of the column that has ``role``, as ``channel_of`` does."""
    value = _plain(cell)
    if value in _ALL:
        return None
    if value in _BY_NAME:
        return _BY_NAME[value]
    if not _is_number(value) or int(value) < _FIRST_NUMBER[role]:
        raise BadRow(f"its channel, {quote(cell)}, is not a channel")
    return int(value) - _FIRST_NUMBER[role]


def _plain(cell: object) -> str:
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    return str(cell).lower().removesuffix(".0")


def _is_number(value: str) -> bool:
    return value.isdecimal() and len(value) <= 2
