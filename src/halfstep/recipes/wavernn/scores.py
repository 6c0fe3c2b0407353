"""Scoring a WaveRNN: its loss while it trains, and the audio that it generates afterwards."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from halfstep.data.audio import Floats
from halfstep.data.audio.writing import wav_bytes
from halfstep.data.features import waveform
from halfstep.data.features.mel_settings import MelSettings
from halfstep.models.wavernn.model import WaveRnn
from halfstep.recipes.common import corpora, validation
from halfstep.recipes.common.validation import LossSum
from halfstep.recipes.spec import Evaluation
from halfstep.recipes.wavernn.crops import Clips, Crops, collate, load_clips
from halfstep.recipes.wavernn.options import WaveRnnOptions
from halfstep.recipes.wavernn.vocoder import WaveRnnVocoder
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import extras
from halfstep.runtime.system.console import say

_VALIDATION_CROPS = 256
_VALIDATION_CROP_FRAMES = 3
_CROPS_PER_BATCH = 32
_SAMPLE_SECONDS = 2.5

_Stoi = Callable[[Floats, Floats, int], float]


def validate(model: WaveRnn, clips: Clips) -> dict[str, float]:
    """Give the loss on crops that are spread evenly over the clips."""
    crops = Crops(clips, _VALIDATION_CROP_FRAMES, evenly_spaced=True)
    device = model.fc3.weight.device

    def batch_loss(indices: NDArray[np.int64]) -> LossSum:
        batch = collate([crops[index] for index in indices], clips.description.shape)
        nll = model.nll(batch.labels.to(device), batch.mels.to(device))
        return LossSum(nll.sum().item(), nll.numel())

    chosen = np.unique(np.linspace(0, len(crops) - 1, _VALIDATION_CROPS).astype(int))
    batch_size = _CROPS_PER_BATCH * validation.batch_factor(model)
    batches = np.array_split(chosen, math.ceil(len(chosen) / batch_size))
    losses = validation.map_over_processes(batch_loss, batches)
    return {"loss": validation.mean_loss(losses)}


def illustrate(model: WaveRnn, clips: Clips) -> dict[str, bytes]:
    """Vocode the start of the first clip, and give that as a WAV file."""
    settings = clips.description.mels
    frames = int(_SAMPLE_SECONDS * settings.frames_per_second)
    mels = clips.features.get(clips.rows[0], 0, slice(frames))
    samples = WaveRnnVocoder(clips.description, model).vocode(mels, shows_progress=False)
    return {"speech.wav": wav_bytes(samples, settings.sample_rate)}


def evaluate(
    vocoder: WaveRnnVocoder, options: WaveRnnOptions, evaluation: Evaluation
) -> dict[str, float]:
    """Give the scores that ``halfstep evaluate`` prints."""
    corpus = corpora.for_scoring(options, evaluation.split, needs_text=False)
    clips = load_clips(corpus.utterances, vocoder.description, options)
    problems = corpora.report_unusable(clips, corpus)
    audio_scores = _score_audio(vocoder, clips)
    loss = validate(vocoder.model, clips)
    return audio_scores | loss | {"utterances": len(clips), "left_out": len(problems)}


def _score_audio(vocoder: WaveRnnVocoder, clips: Clips) -> dict[str, float]:
    """Measure how near to the recordings the vocoder's audio is, and Griffin-Lim's beside it."""
    settings = vocoder.mel_settings
    stoi = _import_stoi()
    methods: dict[str, Callable[[Floats], Floats]] = {
        "": vocoder.vocode,
        "griffin_lim_": settings.griffin_lim,
    }
    scores = defaultdict(list)
    for row in clips.rows:
        mels = clips.features.get(row)
        recorded = settings.without_emphasis(waveform.samples_of(clips.waveforms.get(row)))
        for prefix, to_audio in methods.items():
            generated = np.pad(to_audio(mels), (0, settings.hop))[: len(recorded)]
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
