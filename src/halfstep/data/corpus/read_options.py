"""What a command tells the readers of corpora, and the value of ``--columns``."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from halfstep.runtime.errors import UsageError

ROLES = (
    *("path", "text", "speaker", "language", "id", "split", "task"),
    *("start", "end", "duration", "start_ms", "end_ms", "duration_ms"),
    *("start_sample", "end_sample"),
    *("channel", "channel_from_0", "channel_from_1"),
)
"""What a column of a list can be used as."""

NO_COLUMN = "none"

_EXAMPLE = "--columns path=1,text=3 or --columns text=translation"


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options that the readers of all layouts share."""

    needs_text: bool = True
    """Whether an utterance without a transcript is a problem."""
    encoding: str | None = None
    """Of the text files that are not Unicode. Without one, it is guessed."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """By role, the column that the user chose: its name, its number from 1, or ``NO_COLUMN``."""


def parse_columns(value: str | None) -> dict[str, str]:
    """Turn the value of ``--columns``, such as ``path=1,text=3``, into columns by role."""
    columns: dict[str, str] = {}
    for pair in value.split(",") if value else ():
        role, _, column = pair.partition("=")
        role = role.strip().lower()
        if not column.strip():
            raise UsageError(f"--columns takes ROLE=COLUMN, not '{pair}'. For example: {_EXAMPLE}.")
        if role not in ROLES:
            raise UsageError(
                f"--columns knows no role '{role}'. The roles are: {', '.join(ROLES)}. For "
                f"example: {_EXAMPLE}."
            )
        if any(plain_role(role) == plain_role(earlier) for earlier in columns):
            raise UsageError(f"--columns gives the {plain_role(role)} twice. Keep one.")
        columns[role] = column.strip()
    return columns


def plain_role(role: str) -> str:
    """Return a role without its unit: ``start`` for ``start_ms``."""
    return role.partition("_")[0]
