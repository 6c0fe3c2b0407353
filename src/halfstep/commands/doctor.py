"""``halfstep doctor``."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from halfstep.commands.shared.command import Invocation, JsonFlag, RecipeCommand
from halfstep.engine.options import RunOptions

if TYPE_CHECKING:
    from halfstep.engine.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class Doctor(JsonFlag, RecipeCommand):
    """Say which precision is fastest here, what would overflow, and what limits speed."""

    name = "doctor"
    run_flags = (
        "data",
        "columns",
        "encoding",
        "allow_commands",
        "start_from",
        "batch_seconds",
        "device",
        "max_duration",
        "optimizer",
        "dropout",
        "freeze",
        "noise",
        "reverb",
    )

    def run(self, invocation: Invocation) -> None:
        """Measure each precision on the batches that a run would begin with."""
        from halfstep import doctor
        from halfstep.recipes import building
        from halfstep.runtime.system import hardware

        options = invocation.options_for(self.recipe)
        options = building.with_flags_of_source(self.recipe, options, invocation.given)
        hardware.tune_process()
        recipe = building.build(self.recipe, options)
        batches = _first_micro_batches(recipe, options)
        diagnosis = doctor(
            recipe.model, recipe.optimizer, recipe.loss, batches, fixed_shapes=recipe.fixed_shapes
        )
        print(json.dumps(diagnosis.to_json()) if self.json else diagnosis)


def _first_micro_batches(recipe: "Recipe", options: RunOptions) -> Iterator[object]:
    """Size the micro-batches, and give an iterator that loads the first one of each step."""
    from halfstep.data.batching.plan import EpochPlan, MicroBatcher
    from halfstep.engine.autotune.batch_size import CPU_MAX_DURATION, find_max_duration
    from halfstep.engine.step.pass_config import PassConfig
    from halfstep.engine.step.runners import make_runners

    seed = 0
    epoch = 0
    lengths = recipe.data.lengths
    batch_seconds = options.batch_seconds or recipe.batch_seconds
    plan = EpochPlan(lengths, batch_seconds, seed, epoch)
    max_duration = options.max_duration
    if max_duration is None:
        runner = make_runners(recipe.model, recipe.optimizer, recipe.loss).joint
        wanted = min(batch_seconds, CPU_MAX_DURATION)
        with runner.transaction(seed):
            max_duration = find_max_duration(runner, recipe.data, PassConfig(), wanted, seed)
    batcher = MicroBatcher(max_duration)

    # The sizing stays outside the generator, since doctor times each wait for a batch.
    def load() -> Iterator[object]:
        for index in range(len(plan)):
            micro_batches = batcher(plan[index], lengths)
            yield from recipe.data.load(micro_batches[:1], seed, epoch)

    return load()
