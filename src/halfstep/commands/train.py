"""``halfstep train``."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from halfstep.commands.shared.command import Invocation, RecipeCommand
from halfstep.commands.shared.scores import print_scores
from halfstep.engine.options import RunOptions
from halfstep.runtime import flags
from halfstep.runtime.flags import flag
from halfstep.runtime.system.console import say


@dataclass(frozen=True, kw_only=True)
class Train(RecipeCommand):
    """Start a run, or resume it."""

    name = "train"
    run_flags = tuple(flags.declared(RunOptions))

    devices: int | None = flag(
        None,
        help="How many local processes to train with. By default one for each visible GPU.",
        above=0,
        at_most=1024,
        group="hardware",
    )
    config: Path | None = flag(
        None,
        help="A TOML file of further flags, such as: batch_seconds = 60",
        metavar="FILE",
    )

    def run(self, invocation: Invocation) -> None:
        """Train, and print the best model's validation scores."""
        options = invocation.options_for(self.recipe)
        self.train(options, invocation.arguments, invocation.given)

    def train(self, options: RunOptions, arguments: Sequence[str], given: Collection[str]) -> None:
        """Train in this process, or run ``halfstep ARGUMENTS`` in one process for each device."""
        started = time.monotonic()  # before torch is imported, which --time-limit counts
        from halfstep.commands.shared import launch
        from halfstep.runtime.system.signals import die_with_parent

        if launch.is_launched():
            die_with_parent()
            started = launch.start_of_the_command(started)
        else:
            count = launch.process_count(self.devices, options.device)
            if count > 1:
                launch.launch(count, arguments, started)
                return

        from halfstep.recipes import training
        from halfstep.runtime import distributed

        scores = training.train(self.recipe, options, given, started)
        distributed.leave()
        if scores:
            say("On the validation data:")
            print_scores(scores)
