"""How near a vocoder's audio is to the recordings."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import nn

from halfstep.data.audio import Floats
from halfstep.data.audio.writing import wav_bytes
from halfstep.data.features.mel_settings import MelSettings
from halfstep.recipes.common import validation
from halfstep.recipes.common.validation import LossSum
from halfstep.recipes.common.vocoder_clips import Crops, VocoderClips
from halfstep.runtime import seeding
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import extras
from halfstep.runtime.system.console import say

CropT = TypeVar("CropT")
Vocode = Callable[[Floats], Floats]
"""Turns ``(frames, bands)`` mels into samples that start at the centre of the first frame."""

_VALIDATION_CROPS = 256
_CROPS_PER_BATCH = 32

_Stoi = Callable[[Floats, Floats, int], float]


def mean_over_crops(
    batch_loss: Callable[[list[CropT]], LossSum],
    model: nn.Module,
    clips: VocoderClips[CropT],
    frames: int,
) -> float:
    """Give the mean of a loss on crops that are spread evenly over the clips."""
    crops = Crops(clips, frames, evenly_spaced=True)
    chosen = np.unique(np.linspace(0, len(crops) - 1, _VALIDATION_CROPS).astype(int))
    batch_size = _CROPS_PER_BATCH * validation.batch_factor(model)
    batches = np.array_split(chosen, math.ceil(len(chosen) / batch_size))
    device = next(model.parameters()).device

    def seeded_loss(indices: NDArray[np.int64]) -> LossSum:
        # A generator may draw noise, which must not depend on the batches that this process had.
        with seeding.seeded(int(indices[0]), device):
            return batch_loss([crops[index] for index in indices])

    return validation.mean_loss(validation.map_over_processes(seeded_loss, batches))


def illustrate(vocode: Vocode, clips: VocoderClips[Any], seconds: float) -> dict[str, bytes]:
    """Give the start of the first clip as WAV files: vocoded, and as it was recorded."""
    settings = clips.settings
    row = clips.rows[0]
    generated = vocode(clips.mels_between(row, 0, int(seconds * settings.frames_per_second)))
    recorded = clips.recording(row)[: len(generated)]
    return {
        "speech.wav": wav_bytes(generated, settings.sample_rate),
        "recording.wav": wav_bytes(recorded, settings.sample_rate),
    }


def score_audio(vocode: Vocode, clips: VocoderClips[Any]) -> dict[str, float]:
    """Measure how near to the recordings the vocoder's audio is, and Griffin-Lim's beside it."""
    settings = clips.settings
    stoi = _import_stoi()
    methods: dict[str, Vocode] = {"": vocode, "griffin_lim_": settings.griffin_lim}
    scores = defaultdict(list)
    for row in clips.rows:
        mels = clips.features.get(row)
        recorded = clips.recording(row)
        for prefix, to_audio in methods.items():
            generated = np.pad(to_audio(mels), (0, 2 * settings.hop))[: len(recorded)]
            for name, score in _compare(generated, recorded, settings, stoi).items():
                scores[prefix + name].append(score)
    return {name: float(np.mean(values)) for name, values in scores.items()}


def _import_stoi() -> _Stoi | None:
    """Give the function for short-time objective intelligibility, or say how to install it."""
    try:
        stoi: _Stoi = extras.require("pystoi", "The STOI score", "pystoi").stoi
    except UsageError as remedy:
        say(str(remedy))
        return None
    return stoi


def _compare(
    generated: Floats, recorded: Floats, settings: MelSettings, stoi: _Stoi | None
) -> dict[str, float]:
    """Give the mel distance between two waveforms of one length, and their STOI if it exists."""
    generated_db = settings.decibels(settings(generated))
    recorded_db = settings.decibels(settings(recorded))
    scores = {"mel_distance_db": np.abs(generated_db - recorded_db).mean()}
    if stoi:
        # It needs 0.4 s of speech, and with less it warns or raises.
        with suppress(RuntimeWarning, ValueError), warnings.catch_warnings(action="error"):
            scores["stoi"] = stoi(recorded, generated, settings.sample_rate)
    return scores
