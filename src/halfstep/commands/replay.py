"""``halfstep replay``."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

from halfstep.commands.shared.command import Invocation, RunFolderCommand
from halfstep.recipes import registry
from halfstep.runtime.flags import argument
from halfstep.runtime.system.console import printable


@dataclass(frozen=True, kw_only=True)
class Replay(RunFolderCommand):
    """Run a saved bad batch again, and say where it fails. The exit status is 1 if it does."""

    name = "replay"
    run_flags = ("device",)

    failure: Path = argument("PATH", help="A folder in a run's failures.")

    def run(self, invocation: Invocation) -> None:
        """Make the run's model and loss again, and replay the batch with them."""
        from halfstep import replay
        from halfstep.engine.settings import Settings
        from halfstep.recipes import building, loading
        from halfstep.recipes.settings import applying
        from halfstep.recipes.spec import ReplayParts
        from halfstep.recipes.store import saved
        from halfstep.recipes.store.config import RunConfig
        from halfstep.runtime.system import hardware

        folder = saved.folder_of(self.failure)
        recipe = loading.recipe_of(folder, self.recipe)
        spec = registry.spec(recipe)
        device = invocation.run_options().device
        options = RunConfig.read(folder).options_as(spec.options)
        if spec.for_replay:
            parts = spec.for_replay(folder, hardware.pick_device(device))
        else:
            built = building.build(recipe, applying.without(replace(options, device=device)))
            parts = ReplayParts(built.model, built.loss, built.split)
        applying.apply_to_model(parts.model, Settings.of(options))

        finding = replay(self.failure, parts.model, parts.loss, parts.split)
        print(printable(finding) if finding else "The batch no longer fails.")
        if finding:
            sys.exit(1)
