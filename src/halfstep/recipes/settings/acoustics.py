"""``--noise`` and ``--reverb``: handing the user's recordings to a recipe's training data."""

from typing import TYPE_CHECKING, Any

from halfstep.engine import settings as setting_flags
from halfstep.engine.options import RunOptions
from halfstep.engine.recipe import Recipe
from halfstep.engine.settings import Settings
from halfstep.recipes.capabilities import Embedder, Recogniser
from halfstep.recipes.common import ordering
from halfstep.recipes.spec import RecipeSpec
from halfstep.recipes.store import saved
from halfstep.runtime.errors import UsageError, changed_settings_error
from halfstep.runtime.system import files

if TYPE_CHECKING:
    from halfstep.data.audio.acoustics import Acoustics

FILE = "acoustics.json"
"""By flag, how many recordings the run has found, and their digest."""


def refuse_early(name: str, spec: RecipeSpec[Any], settings: Settings) -> None:
    """Refuse the wrong kind of recipe or a missing folder, before a corpus is read."""
    for spelling, folders in (("--noise", settings.noise), ("--reverb", settings.reverb)):
        if folders and spec.loaded and not (spec.offers(Recogniser) or spec.offers(Embedder)):
            raise UsageError(
                f"{spelling} is for recognisers and speaker encoders: {name} would learn to "
                "produce it. Leave it out."
            )
        for folder in folders:
            if files.is_missing(folder):
                raise UsageError(f"{spelling} {folder} does not exist. Give a folder of audio.")


def apply(recipe: Recipe, options: RunOptions) -> None:
    """Have the training audio disturbed as it is loaded.

    A data set that has the attribute ``acoustics`` applies them itself. For any other, the features
    of its recordings do.
    """
    settings = Settings.of(options)
    if not settings.noise and not settings.reverb:
        return
    taker: Any = recipe.data.dataset
    if not hasattr(taker, "acoustics"):
        recordings = ordering.recordings_of(taker)
        if recordings is None:
            raise UsageError(
                "This recipe loads its own audio, which --noise and --reverb cannot reach. Leave "
                "them out, and augment in its data set."
            )
        taker = recordings.features
    taker.acoustics = _read(settings)
    record = taker.acoustics.record()
    _require_unchanged(record, options)
    recipe.files = {**recipe.files, FILE: files.json_bytes(record)}


def _read(settings: Settings) -> "Acoustics":
    from halfstep.data.audio.acoustics import Acoustics, Noises, Rooms

    def share(given: float | None, default: float) -> float:
        return default if given is None else given

    snr = settings.noise_snr or setting_flags.NOISE_SNR
    return Acoustics(
        noises=Noises(settings.noise) if settings.noise else None,
        rooms=Rooms(settings.reverb) if settings.reverb else None,
        noise_share=share(settings.noise_share, setting_flags.NOISE_SHARE),
        reverb_share=share(settings.reverb_share, setting_flags.REVERB_SHARE),
        snr_db=(min(snr), max(snr)),
    )


def _require_unchanged(record: dict[str, Any], options: RunOptions) -> None:
    if options.accept_changes or not saved.is_resumed(options):
        return
    assert options.out is not None
    path = options.out / FILE
    earlier = files.read_json(path) if path.exists() else {}
    for name, before in earlier.items():
        if name in record and record[name] != before:
            raise changed_settings_error(
                f"--{name} has other recordings: {record[name]['files']:,} file(s), which were "
                f"{before['files']:,}"
            )
