"""The errors that halfstep raises on purpose. Each message names a cause and a remedy."""

import difflib
import signal
from collections.abc import Iterable

_MAX_QUOTED_CHARACTERS = 200


class UsageError(Exception):
    """Something given to halfstep is wrong. The command exits with status 2."""


class DoesNotFit(UsageError):
    """Memory ran out where no smaller micro-batch would help."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        remedy = remedy or "Use a smaller model, or a device with more free memory."
        super().__init__(f"{cause} {remedy}")
        self.cause = cause


class TrainingError(RuntimeError):
    """The run cannot go on. The command exits with status 1."""


class Diverged(TrainingError):
    """The weights went bad, and no other precision or batch would help."""


class RankLost(TrainingError):
    """Another process of the job has died, has left, or does not answer."""

    def __init__(self, message: str, absent: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.absent = tuple(absent)
        """The ranks that have gone, if they are known."""


class FolderGone(TrainingError):
    """The run's folder was moved or removed, so nothing may be written to its path."""


class Interrupted(SystemExit):
    """A signal asked the run to stop, and it has been saved. Uncaught, it exits with 128 + n."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


def first_line(error: BaseException) -> str:
    """Return the first line of the error's message, short enough to quote inside a sentence."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:_MAX_QUOTED_CHARACTERS].rstrip(". ")


def changed_settings_error(what: str, remedy: str = "Restore that") -> UsageError:
    """Make the error for resuming a run with settings that would make it another run."""
    return UsageError(
        f"This run was saved with other settings: {what}. {remedy}, use a new run folder, "
        "or resume with the change by passing --accept-changes (in Python, accept_changes=True)."
    )


def newer_release_error(source: object, unknown: str) -> UsageError:
    """Make the error for something stored that has a setting which this release lacks."""
    return UsageError(
        f"{source} is from a newer halfstep: it has {unknown}, which this one does not know. "
        "Upgrade halfstep to open it."
    )


def unknown_name_error(what: str, given: str, known: Iterable[str]) -> UsageError:
    """Make the error for a name that is not among ``known``. It suggests the nearest, if any."""
    names = list(known)
    nearest = difflib.get_close_matches(given, names, n=1)
    hint = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."
    return UsageError(f"There is no {what} '{given}'. {hint}")
