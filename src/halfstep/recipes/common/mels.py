"""Choosing the mel settings of a new synthesizer or vocoder, and comparing those of two models."""

from pathlib import Path

from halfstep.data.features.mel_settings import PUBLISHED, MelSettings
from halfstep.recipes.common.options import MelOptions
from halfstep.recipes.store import description, saved
from halfstep.runtime.errors import UsageError, unknown_name_error


def of_model(folder: Path) -> MelSettings:
    """Read the mel settings in a folder's ``model.json``."""

    def parse(document: dict[str, dict[str, object]]) -> MelSettings:
        if "mels" not in document:
            raise UsageError(f"{folder} has no mel settings: it is not a synthesizer or vocoder.")
        return description.dataclass_from_json(MelSettings, document["mels"])

    return description.read(folder, parse)


def choose(options: MelOptions, default: MelSettings) -> MelSettings:
    """Give the settings of ``--features``, or the default, with the other mel flags applied."""
    settings = _named(options.features) if options.features else default
    return settings.with_overrides(options.sample_rate, options.hop, options.bands)


def _named(name: str) -> MelSettings:
    """Give the published settings of that name, or those of the model at that path."""
    if name in PUBLISHED:
        return PUBLISHED[name]
    if Path(name).exists():
        return of_model(saved.folder_of(Path(name)))
    raise unknown_name_error("set of mel settings, or model, named", name, PUBLISHED)


def require_same_settings(first: MelSettings, second: MelSettings, names: str, remedy: str) -> None:
    """Refuse settings that differ, and list the differences. ``names`` says whose the two are."""
    differences = first.differences(second)
    if differences:
        raise UsageError(f"{names} have different mel settings: {', '.join(differences)}. {remedy}")
