"""Train speech models at the fastest precision that is safe, and never lose a run.

The names in ``__all__`` are the public library, with ``halfstep.runtime.paths``. Every other module
below this one is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from halfstep.runtime.errors import Diverged, Interrupted, TrainingError, UsageError
from halfstep.runtime.version import VERSION

if TYPE_CHECKING:
    from halfstep.data.batching.loader import Examples
    from halfstep.engine.autotune.doctor import doctor
    from halfstep.engine.loss import Loss
    from halfstep.engine.options import RunOptions
    from halfstep.engine.recipe import Recipe
    from halfstep.engine.recovery.bad_batches import replay
    from halfstep.engine.step.report import StepReport
    from halfstep.engine.step.sharing import shared
    from halfstep.engine.stepper import Stepper
    from halfstep.logs.journal import Event
    from halfstep.recipes.capabilities import Embedder, Exporter, Recogniser, Synthesizer, Vocoder
    from halfstep.recipes.function_options import Options
    from halfstep.recipes.spec import RecipeSpec
    from halfstep.runtime.flags import flag

__version__ = VERSION
__all__ = [
    "Diverged",
    "Embedder",
    "Event",
    "Examples",
    "Exporter",
    "Interrupted",
    "Loss",
    "Options",
    "Recipe",
    "RecipeSpec",
    "Recogniser",
    "RunOptions",
    "StepReport",
    "Stepper",
    "Synthesizer",
    "TrainingError",
    "UsageError",
    "Vocoder",
    "doctor",
    "flag",
    "replay",
    "shared",
]

# Imported on first use, so that the command can answer --help without importing torch.
_HOMES = {
    "Embedder": "recipes.capabilities",
    "Event": "logs.journal",
    "Examples": "data.batching.loader",
    "Exporter": "recipes.capabilities",
    "Loss": "engine.loss",
    "Options": "recipes.function_options",
    "Recipe": "engine.recipe",
    "RecipeSpec": "recipes.spec",
    "Recogniser": "recipes.capabilities",
    "RunOptions": "engine.options",
    "StepReport": "engine.step.report",
    "Stepper": "engine.stepper",
    "Synthesizer": "recipes.capabilities",
    "Vocoder": "recipes.capabilities",
    "doctor": "engine.autotune.doctor",
    "flag": "runtime.flags",
    "replay": "engine.recovery.bad_batches",
    "shared": "engine.step.sharing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'halfstep' has no attribute '{name}'")
    return getattr(importlib.import_module(f"halfstep.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
