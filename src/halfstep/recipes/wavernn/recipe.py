"""From a corpus, or from a synthesizer's teacher-forced mels, to a ``Recipe``."""

import itertools
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from halfstep.data.batching.loader import Examples
from halfstep.data.corpus.utterance import Utterance, say_problems
from halfstep.data.features import waveform
from halfstep.data.features.mel_settings import PUBLISHED
from halfstep.engine.loss import Loss
from halfstep.engine.recipe import Recipe
from halfstep.models.wavernn.model import WaveRnn, WaveRnnConfig
from halfstep.optim import muon
from halfstep.recipes.common import corpora, forced_mels, mels
from halfstep.recipes.common.sizes import Plan
from halfstep.recipes.spec import Evaluation, RecipeSpec, ReplayParts
from halfstep.recipes.store import saved
from halfstep.recipes.wavernn.crops import Batch, Clips, Crops, collate
from halfstep.recipes.wavernn.options import WaveRnnOptions
from halfstep.recipes.wavernn.vocoder import Description, WaveRnnVocoder
from halfstep.runtime import distributed
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import extras
from halfstep.runtime.system.console import say

_VALIDATION_CROPS, _CROPS_AT_ONCE = 256, 32
_SAMPLE_SECONDS = 2.5


@dataclass(frozen=True)
class Preset:
    shape: WaveRnnConfig
    features: str
    crop_frames: int
    plan: Plan


PRESETS = {
    "tiny": Preset(
        WaveRnnConfig((5, 5, 8), "raw", 6, True, 16, 16, 12, 1, 8),
        "sv2tts",
        1,
        Plan(True, 4e-3, 0.2, 150, 10),
    ),
    "small": Preset(
        WaveRnnConfig((5, 5, 8), "raw", 8, True, 128, 128, 128, 3, 128),
        "sv2tts",
        1,
        Plan(True, 5e-3, 0.8, 3000, 200),
    ),
    "base": Preset(WaveRnnConfig(), "fatchord", 5, Plan(False, 1e-4, 2.0, 1_000_000, 2000)),
}


def loss(model: WaveRnn, batch: Batch) -> Loss:
    nll = model.nll(batch.labels, batch.mels)
    return Loss(nll.sum(), nll.numel())


def factors_of(hop: int) -> tuple[int, ...]:
    """Up to three, as even as the hop allows."""
    divisors = [number for number in range(1, hop + 1) if hop % number == 0]
    pairs = itertools.combinations_with_replacement(divisors, 2)
    best = min(((a, b, hop // (a * b)) for a, b in pairs if hop % (a * b) == 0), key=sum)
    return tuple(sorted(factor for factor in best if factor > 1))


def _describe(options: WaveRnnOptions) -> tuple[Description, saved.Saved | None]:
    folder, source = saved.starting_point(options, "wavernn")
    if folder:
        return Description.read(folder), source
    preset = PRESETS[options.preset or "small"]
    exported = forced_mels.settings_in(options.data)
    settings = mels.choose(options, next(iter(exported.values()), PUBLISHED[preset.features]))
    shape = replace(preset.shape, mode=options.mode or preset.shape.mode)
    if options.upsampling or shape.hop != settings.hop:
        shape = replace(shape, factors=options.upsampling or factors_of(settings.hop))
    return Description(shape, settings), None


def _clips(
    utterances: Sequence[Utterance], described: Description, options: WaveRnnOptions
) -> Clips:
    sources = (*options.data, *options.valid)
    for folder, settings in forced_mels.settings_in(sources).items():
        remedy = "Train a new vocoder on them, without flags that change the settings."
        mels.require_alike(described.mels, settings, f"The vocoder and {folder}", remedy)
    return Clips(utterances, corpora.cache(options), described, forced_mels.files_in(sources))


def check(utterances: Sequence[Utterance], options: WaveRnnOptions) -> Clips:
    return _clips(utterances, _describe(options)[0], options)


def build(options: WaveRnnOptions) -> Recipe:
    (described, source), preset = _describe(options), PRESETS[options.preset or "small"]
    corpus, dev = corpora.for_training(options, needs_text=False)
    train, valid = (_clips(part.utterances, described, options) for part in (corpus, dev))
    left_out = corpora.account((corpus, dev), train, valid, options)

    model = described.model().to(options.device)
    optimizer = muon.for_model(
        model, preset.plan.rate(options.lr, bool(source)), preset.plan.muon, ["fc3"]
    )
    if source:
        source.start(model, optimizer)
    crops = Crops(train, preset.crop_frames)
    seconds = np.full(len(crops), preset.crop_frames / described.mels.frames_per_second)
    return Recipe(
        model=model,
        optimizer=optimizer,
        loss=loss,
        data=Examples(crops, seconds, partial(collate, shape=described.shape), train.identity),
        evaluate=partial(_validate, clips=valid) if len(valid) else None,
        **preset.plan.for_corpus(seconds.sum()),
        clip_norm=4.0,
        scores_first=bool(options.start_from),
        illustrate=lambda _: _sample(
            WaveRnnVocoder(described, model), valid if len(valid) else train
        ),
        files=described.file() | left_out,
    )


def _validate(model: WaveRnn, clips: Clips) -> dict[str, float]:
    """The loss on evenly spaced crops. The processes share batches that do not depend on them."""
    crops, everyone, device = (
        Crops(clips, 3, fixed=True),
        distributed.current(),
        model.fc3.weight.device,
    )
    chosen = np.unique(np.linspace(0, len(crops) - 1, _VALIDATION_CROPS).astype(int))
    batches, sums = np.array_split(chosen, -(-len(chosen) // _CROPS_AT_ONCE)), []
    for indices in batches[everyone.rank :: everyone.size]:
        batch = collate([crops[index] for index in indices], model.shape)
        nll = model.nll(batch.labels.to(device), batch.mels.to(device))
        sums.append((nll.sum().item(), nll.numel()))
    total, count = np.sum(sorted(pair for shard in everyone.gather(sums) for pair in shard), axis=0)
    return {"loss": float(total / count)}


def _sample(vocoder: WaveRnnVocoder, clips: Clips) -> dict[str, bytes]:
    settings = vocoder.described.mels
    heard = clips.features.get(
        clips.rows[0], 0, slice(int(_SAMPLE_SECONDS * settings.frames_per_second))
    )
    return {
        "speech.wav": waveform.wav_bytes(
            vocoder.vocode(heard, shows_progress=False), settings.sample_rate
        )
    }


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    return ReplayParts(Description.read(run).model().to(device), loss)


def evaluate(
    vocoder: WaveRnnVocoder, options: WaveRnnOptions, evaluation: Evaluation
) -> dict[str, float]:
    """The loss, and how near to the recordings its speech is, beside Griffin-Lim's."""
    corpus, settings = (
        corpora.for_scoring(options, evaluation.split, needs_text=False),
        vocoder.described.mels,
    )
    clips = _clips(corpus.utterances, vocoder.described, options)
    corpora.require_some(clips, corpus, "score")
    say_problems(problems := corpus.problems + clips.problems, "'halfstep check' lists them all.")
    stoi = None
    try:
        stoi = extras.require("pystoi", "The STOI score", "pystoi").stoi
    except UsageError as remedy:
        say(str(remedy))
    found: dict[str, list[float]] = {}
    for row in clips.rows:
        given = clips.features.get(row)
        recorded = settings.without_emphasis(waveform.samples_of(clips.waves.get(row)))
        for prefix, speak in (("", vocoder.vocode), ("griffin_lim_", settings.griffin_lim)):
            spoken = np.pad(speak(given), (0, settings.hop))[: len(recorded)]
            first, second = (settings.decibels(settings(wave)) for wave in (spoken, recorded))
            found.setdefault(f"{prefix}mel_distance_db", []).append(np.abs(first - second).mean())
            # It needs 0.4 s of speech, and with less warns or raises.
            with suppress(RuntimeWarning, ValueError), warnings.catch_warnings(action="error"):
                scores = [stoi(recorded, spoken, settings.sample_rate)] if stoi else []
                found.setdefault(f"{prefix}stoi", []).extend(scores)
    means = {name: float(np.mean(values)) for name, values in found.items() if values}
    return (
        means
        | _validate(vocoder.model, clips)
        | {"utterances": len(clips), "left_out": len(problems)}
    )


SPEC = RecipeSpec(
    options=WaveRnnOptions,
    build=build,
    loaded=WaveRnnVocoder,
    defaults=saved.with_preset,
    stores_lr=True,
    handles_start_from=True,
    check=check,
    needs_text=False,
    evaluate=evaluate,
    for_replay=for_replay,
)
