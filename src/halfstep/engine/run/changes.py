"""Settings that differ between a saved run and the call that resumes it."""

from dataclasses import dataclass

from halfstep.engine.events import PendingEvent


@dataclass(frozen=True)
class Change:
    """A difference that would make it another run, and so needs the user's consent."""

    setting: str
    saved: object
    requested: object
    description: str

    @classmethod
    def of(cls, setting: str, *, saved: object, requested: object) -> "Change":
        """Make a change that is described in the usual words."""
        return cls(setting, saved, requested, f"{setting} was {saved}, not {requested}")

    def event(self, restarts_epoch: bool = False) -> PendingEvent:
        """Return the event which says that the change was accepted."""
        where = " from the start of the epoch" if restarts_epoch else ""
        message = f"Going on as asked{where}, although {self.description}."
        details = {
            "setting": self.setting.removeprefix("the "),
            "saved": self.saved,
            "requested": self.requested,
        }
        return PendingEvent("change", message, details)
