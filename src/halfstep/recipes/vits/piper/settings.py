"""The JSON beside a Piper voice: its symbols, speakers, sample rate and noise scales."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from halfstep.data.features.mel_settings import MelSettings
from halfstep.data.text.piper_symbols import MARKS, PiperSymbols
from halfstep.data.text.symbols import UNKNOWN_LANGUAGE
from halfstep.models.vits import VitsConfig
from halfstep.recipes.vits.description import Description, piper_mels
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system.console import warn

_OWN_KEY = "halfstep"
"""Under it, an exported voice keeps what Piper's keys cannot say."""
_SCALES = {
    "noise_scale": "noise_scale",
    "length_scale": "length_scale",
    "duration_noise": "noise_w",
}
"""Piper's key for each field of a ``Description``."""
_SAMPLE_RATES = range(4000, 192_001)
_LARGEST_SCALE = 10
_ASSUMED_VOICE = "en-us"
_ASSUMED_SAMPLE_RATE = 22_050
_FEWEST_USUAL_SYMBOLS = 130
"""Those of Piper's first voices. Later ones have added to the end of the table."""


def read(path: Path, config: VitsConfig) -> Description:
    """Describe the voice that has these settings and a model of this config."""
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read {path}: {first_line(error)}.") from None
    try:
        description = _parse(fields, config)
        disagreements = _disagreements(fields, config)
    except KeyError as error:
        raise UsageError(f"{path} is not a Piper voice's JSON: it has no {error}.") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UsageError(f"{path} is damaged, or is another voice's: {error}.") from None
    if disagreements:
        warn(f"{path} may be another voice's: {', and '.join(disagreements)}. Check the speech.")
    return description


def _disagreements(fields: dict[str, Any], config: VitsConfig) -> list[str]:
    """Say where the settings contradict the model, in what speaking does not need."""
    sizes = {"num_symbols": config.symbols, "hop_length": config.hop}
    found = [
        f"its {key} is {fields[key]!r} where the model has {size}"
        for key, size in sizes.items()
        if fields.get(key, size) != size
    ]
    numbers = (fields.get("speaker_id_map") or {}).values()
    unknown = [number for number in numbers if int(number) not in range(config.speakers)]
    if unknown:
        found.append(f"it names speaker {unknown[0]} where the model has {config.speakers}")
    return found


def assumed(checkpoint: Path, config: VitsConfig) -> Description:
    """Describe a voice that has no JSON as an American one with Piper's usual phonemes."""
    usual = PiperSymbols.of_phonemes(_ASSUMED_VOICE).ids
    ids = {symbol: numbers for symbol, numbers in usual.items() if numbers[0] < config.symbols}
    if len(ids) < _FEWEST_USUAL_SYMBOLS:
        raise UsageError(f"{checkpoint} has its own symbols. Put its config.json beside it.")
    fields = {
        "audio": {"sample_rate": _ASSUMED_SAMPLE_RATE},
        "espeak": {"voice": _ASSUMED_VOICE},
        "phoneme_id_map": ids,
    }
    return _parse(fields, config)


def trained_mels(usual: MelSettings, hyper_parameters: dict[str, Any]) -> MelSettings:
    """Give the spectrogram settings that a checkpoint records, and otherwise the usual ones."""
    sample_rate = _checked_rate(hyper_parameters.get("sample_rate", usual.sample_rate))
    window = int(hyper_parameters.get("win_length", usual.window))
    if not 0 < window <= usual.fft:
        raise ValueError(f"its window is {window}, and its FFT {usual.fft}")
    return replace(
        usual,
        sample_rate=sample_rate,
        window=window,
        bands=int(hyper_parameters.get("mel_channels", usual.bands)),
        low_hz=float(hyper_parameters.get("mel_fmin") or 0),
        high_hz=float(hyper_parameters.get("mel_fmax") or sample_rate / 2),
    )


def _parse(fields: dict[str, Any], config: VitsConfig) -> Description:
    front_end = _front_end(fields)
    if front_end.size > config.symbols:
        raise ValueError(f"it has ids up to {front_end.size - 1}, for {config.symbols} symbols")
    stored = fields.get("inference") or {}
    scales = {own: float(stored[key]) for own, key in _SCALES.items() if key in stored}
    is_usable = all(0 <= scale <= _LARGEST_SCALE for scale in scales.values())
    if not is_usable or scales.get("length_scale") == 0:
        raise ValueError(f"its scales are {stored}")
    return Description(
        config=config,
        front_end=front_end,
        mels=_mels(fields, config),
        speakers=_speakers(fields, config),
        **scales,
    )


def _checked_rate(sample_rate: Any) -> int:
    if sample_rate not in _SAMPLE_RATES:
        raise ValueError(f"its sample rate is {sample_rate!r}")
    return int(sample_rate)


def _mels(fields: dict[str, Any], config: VitsConfig) -> MelSettings:
    sample_rate = _checked_rate(fields["audio"]["sample_rate"])
    return piper_mels(sample_rate, config.hop, fft=2 * (config.spectrum_bins - 1))


def _front_end(fields: dict[str, Any]) -> PiperSymbols:
    ids = {}
    for symbol, numbers in fields["phoneme_id_map"].items():
        ids[symbol] = [int(n) for n in numbers] if isinstance(numbers, list) else [int(numbers)]
        if min(ids[symbol], default=-1) < 0:
            raise ValueError(f"the ids of {symbol!r} are {numbers}")
    for mark in MARKS:
        if mark not in ids:
            raise ValueError(f"its phoneme_id_map has no {mark!r}")

    # Piper's preprocessing has written this as the name of an enum's member.
    kind = str(fields.get("phoneme_type", "espeak")).lower().removeprefix("phonemetype.")
    if kind == "text":
        return _letters(fields, ids)
    if kind != "espeak":
        raise UsageError(
            f"This voice reads {kind!r} phonemes. halfstep has only espeak-ng's, and letters."
        )
    replacements = fields.get("phoneme_map") or {}
    return PiperSymbols(
        ids=ids,
        language=str(fields["espeak"]["voice"]),
        espeak=True,
        replacements={old: list(map(str, new)) for old, new in replacements.items()},
        clusters=tuple(list(map(str, run)) for run in fields.get("vowel_clusters") or () if run),
    )


def _letters(fields: dict[str, Any], ids: dict[str, list[int]]) -> PiperSymbols:
    """Make a front end of letters. One that tells capitals apart takes text as it is written."""
    own = fields.get(_OWN_KEY) or {}
    language = own.get("language") or (fields.get("espeak") or {}).get("voice")
    has_case = any(ids.get(symbol.lower()) != numbers for symbol, numbers in ids.items())
    return PiperSymbols(
        ids=ids,
        language=str(language or UNKNOWN_LANGUAGE),
        espeak=False,
        normalise=bool(own.get("normalise", not has_case)),
    )


def _speakers(fields: dict[str, Any], config: VitsConfig) -> tuple[str, ...]:
    """Give each speaker's name. One that has none is called by its number."""
    count = int(fields.get("num_speakers", config.speakers))
    if max(count, 1) != config.speakers:
        raise ValueError(f"it has {count} speaker(s), and the model has {config.speakers}")
    if not config.speaker_width:
        return ()
    names = {int(number): name for name, number in (fields.get("speaker_id_map") or {}).items()}
    return tuple(names.get(number, str(number)) for number in range(config.speakers))


def of(description: Description) -> dict[str, Any]:
    """Give the settings with which Piper speaks a voice."""
    front_end = description.front_end
    config = description.config
    fields: dict[str, Any] = {
        "audio": {"sample_rate": description.mels.sample_rate},
        "espeak": {"voice": front_end.language},
        "phoneme_type": "espeak" if front_end.espeak else "text",
        "inference": {key: getattr(description, own) for own, key in _SCALES.items()},
        "hop_length": config.hop,
        "num_symbols": config.symbols,
        "num_speakers": config.speakers,
        "speaker_id_map": {name: number for number, name in enumerate(description.speakers)},
        "phoneme_map": front_end.replacements,
        "phoneme_id_map": front_end.ids,
    }
    if front_end.clusters:
        fields["vowel_clusters"] = front_end.clusters
    if not front_end.espeak:
        fields[_OWN_KEY] = {"language": front_end.language, "normalise": front_end.normalise}
    if not front_end.espeak and front_end.normalise:
        # Piper leaves a text's case as it is, so each capital gets the ids of its small letter.
        capitals = {letter.upper(): ids for letter, ids in front_end.ids.items()}
        single = {capital: ids for capital, ids in capitals.items() if len(capital) == 1}
        fields["phoneme_id_map"] = single | front_end.ids
    return fields
