"""``halfstep import`` of a Piper voice or training checkpoint."""

from pathlib import Path

from halfstep.checkpoint import bundle
from halfstep.models.vits import TRAINING_ONLY
from halfstep.recipes.importing import model_folder
from halfstep.recipes.store import saved
from halfstep.recipes.vits.piper import sources
from halfstep.recipes.vits.piper.checkpoints import DISCRIMINATORS
from halfstep.recipes.vits.piper.sources import Voice
from halfstep.runtime.system import files
from halfstep.runtime.system.console import printable

_RECIPE = "vits"


def convert(path: Path, out: Path, settings_file: Path | None) -> list[str]:
    """Write the model folder, and give the lines of a report. Piper's JSON may be given."""
    saved.require_new_folder(out)
    voice = sources.read(path, settings_file)
    missing = [
        prefix
        for prefix in (*TRAINING_ONLY, DISCRIMINATORS)
        if not any(name.startswith(prefix) for name in voice.weights)
    ]
    state = {"source": "Piper's VITS", "step": voice.step, "missing": missing}
    weights = bundle.Bundle(state, {"model": voice.weights})
    with files.new_folder(out) as folder:
        model_folder.write(folder, _RECIPE, weights, voice.description.to_files())
    return [printable(line) for line in _report(out, voice, missing)]


def _report(out: Path, voice: Voice, missing: list[str]) -> list[str]:
    description = voice.description
    front_end = description.front_end
    reads = f"the phonemes of espeak-ng's {front_end.language}" if front_end.espeak else "letters"
    step = "" if voice.step is None else f", at step {voice.step}"
    lines = [
        f"{out} holds Piper's VITS{step}: {description.config.speakers} speaker(s) at "
        f"{description.mels.sample_rate} Hz, from {reads}.",
        *voice.notes,
    ]
    if set(TRAINING_ONLY) <= set(missing):
        lines.append(
            "An ONNX voice has no posterior encoder, no discriminators, and only a part of the "
            "duration predictor. Speaking needs none of that, and 'train vits --from' fits it."
        )
    elif not missing:
        lines.append("It has its posterior encoder and its discriminators, to go on training.")
    if voice.step is not None:
        lines.append("Optimizer state is not carried over.")
    return lines
