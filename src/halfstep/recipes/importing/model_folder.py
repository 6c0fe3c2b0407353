"""Writing an imported model as a folder that every command opens."""

from collections.abc import Mapping
from pathlib import Path

from halfstep.checkpoint import bundle
from halfstep.recipes import registry
from halfstep.recipes.store.config import RunConfig
from halfstep.runtime.system import files


def write(
    folder: Path, recipe: str, weights: bundle.Bundle, own_files: Mapping[str, bytes]
) -> None:
    """Write the weights, the recipe's files, and a ``config.json`` with the published preset."""
    bundle.write(folder, weights)
    options = registry.options_for(recipe, {"preset": "base"})
    RunConfig.of(folder, recipe, options, default_epochs=1, hardware={}).write()
    for name, content in own_files.items():
        files.write_atomically(folder / name, content)
