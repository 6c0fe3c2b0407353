"""The errors that halfstep raises on purpose. Each message names a cause and a remedy."""

import difflib
import signal
from collections.abc import Iterable


class UsageError(Exception):
    """Something given to halfstep is wrong. The command exits with status 2."""


class TrainingError(RuntimeError):
    """The run cannot go on. The command exits with status 1."""


class Diverged(TrainingError):
    """The weights went bad, and no other precision or batch would help."""


class Interrupted(SystemExit):
    """A signal asked the run to stop, and it has been saved. Uncaught, it exits with 128 + n."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


def first_line(error: BaseException) -> str:
    """The error's gist, short enough to quote inside a sentence."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(". ") if lines else type(error).__name__


def changed(what: str) -> UsageError:
    """The error for resuming a run with settings that would make it another run."""
    return UsageError(
        f"This run was saved with other settings: {what}. Put that back, use a new run folder, "
        "or go on with the change by --accept-changes (in Python, accept_changes=True)."
    )


def unknown(what: str, given: str, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among ``known``, with the nearest one if there is any."""
    names = list(known)
    close = difflib.get_close_matches(given, names, n=1)
    hint = f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(names)}."
    return UsageError(f"There is no {what} '{given}'. {hint}")
