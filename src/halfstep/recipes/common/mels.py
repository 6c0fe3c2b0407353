"""Choosing the mel settings of a new synthesizer or vocoder."""

from pathlib import Path

from halfstep.data.features.mel_settings import PUBLISHED, MelSettings
from halfstep.recipes.common.options import MelOptions
from halfstep.recipes.store import description, saved
from halfstep.runtime.errors import UsageError, unknown


def of_model(folder: Path) -> MelSettings:
    def parse(found: dict[str, dict[str, object]]) -> MelSettings:
        if "mels" not in found:
            raise UsageError(f"{folder} has no mel settings: it is no synthesizer or vocoder.")
        return description.rebuilt(MelSettings, found["mels"])

    return description.read(folder, parse)


def choose(options: MelOptions, default: MelSettings) -> MelSettings:
    if (name := options.features) in PUBLISHED:
        default = PUBLISHED[name]
    elif name and Path(name).exists():
        default = of_model(saved.home_of(Path(name)))
    elif name:
        raise unknown("set of features, and no model,", name, PUBLISHED)
    return default.changed(options.sample_rate, options.hop, options.bands)


def require_alike(first: MelSettings, second: MelSettings, names: str, remedy: str) -> None:
    if differences := first.differences(second):
        raise UsageError(f"{names} have other mel settings: {', '.join(differences)}. {remedy}")
