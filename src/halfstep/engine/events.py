"""What the engine has to report, on its way to becoming an ``Event`` in the run's log.

A message is for people. Every figure and name in it is also in the details, which are for programs.
In ``events.jsonl`` the details stand beside ``step``, ``kind`` and ``message``, so those three keys
are taken. These keys mean the same wherever they appear, because code looks for them:

- ``scale``: the loss scale that an overflow led to.
- ``max_elements``: the micro-batch size that running out of memory led to.
- ``examples``: the examples that were left out.
- ``share``: in a ``data`` event, the share of the step's examples that were left out.
- ``module``: in a ``precision`` event, the module that was pinned to fp32.
"""

from dataclasses import dataclass, field
from typing import Any

from halfstep.runtime.errors import Diverged

Details = dict[str, Any]


@dataclass(frozen=True)
class PendingEvent:
    """An event without a step number, which is given to it when it is logged."""

    kind: str
    message: str
    details: Details = field(default_factory=dict)


class DivergenceFound(Diverged):
    """Divergence as the engine first sees it: a bare reason, and the figures in that reason.

    ``DivergenceGuard.roll_back_or_raise`` turns it into a rollback or into the user's error.
    """

    def __init__(self, reason: str, **details: Any) -> None:
        super().__init__(reason)
        self.details = details
