"""``halfstep average``."""

from dataclasses import dataclass
from pathlib import Path

from halfstep.commands.shared.command import Command, Invocation
from halfstep.runtime.flags import argument, flag


@dataclass(frozen=True, kw_only=True)
class Average(Command):
    """Average a run's last checkpoints into a model folder."""

    name = "average"

    folder: Path = argument("RUN", help="A run folder.")
    out: Path = flag(help="A new folder for the model.")
    last: int = flag(5, help="How many checkpoints.", at_most=1_000_000)

    def run(self, invocation: Invocation) -> None:
        """Write the model folder, and say which steps it holds."""
        from halfstep.recipes.store.saved import average

        steps = average(self.folder, self.last, self.out)
        print(f"{self.out} holds the average of steps {', '.join(map(str, steps))}.")
