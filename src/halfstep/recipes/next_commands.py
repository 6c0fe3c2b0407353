"""The commands to try with a run that has just finished."""

from pathlib import Path
from typing import Any

from halfstep.engine.recipe import Recipe
from halfstep.recipes.capabilities import Embedder, Exporter, Recogniser, Synthesizer, Vocoder
from halfstep.recipes.spec import RecipeSpec
from halfstep.runtime.system.shell import command


def next_commands(spec: RecipeSpec[Any], recipe: Recipe, run: Path) -> list[str]:
    """Give a line for each thing that the model can do. Capitals stand for the user's own files."""
    lines = []
    is_recogniser = spec.offers(Recogniser) or recipe.transcribe is not None
    if is_recogniser:
        lines.append(command("halfstep", "transcribe", run, "AUDIO.wav"))
    if spec.offers(Synthesizer):
        lines.append(command("halfstep", "speak", run, "TEXT", "--out", "speech.wav"))
    if spec.offers(Vocoder):
        lines.append(command("halfstep", "vocode", run, "AUDIO.wav", "--out", "vocoded.wav"))
    if spec.offers(Embedder):
        lines.append(command("halfstep", "embed", run, "AUDIO.wav"))
    if is_recogniser or spec.evaluate or (spec.loaded is None and recipe.evaluate):
        lines.append(command("halfstep", "evaluate", run, "TEST_DATA"))
    if spec.offers(Exporter):
        lines.append(command("halfstep", "export", run, "--out", f"{run}-export"))
    if spec.loaded and spec.loaded.usual_format:
        name = spec.loaded.usual_format
        lines.append(command("halfstep", "export", run, "--format", name, "--out", f"{run}-{name}"))
    return lines
