"""The defaults that follow the GPUs and the corpus: a new run's preset and its batch size.

They rest on the number of GPUs and the corpus's length, and never on a timing. A run stores them.
"""

import io
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from typing import TypeVar

import numpy as np

from halfstep.data import audio
from halfstep.data.corpus.records import Utterance
from halfstep.engine.options import RunOptions
from halfstep.engine.recipe import Recipe
from halfstep.recipes.common import corpora
from halfstep.recipes.common.options import MelOptions, PresetOptions
from halfstep.recipes.spec import GpuDefaults
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say, warn

OptionsT = TypeVar("OptionsT", bound=RunOptions)

_MEASURED_UTTERANCES = 64
_MAX_MEASURED_SECONDS = 3600
_IDLE_SHARE = 0.25
"""A GPU that gets less than this share of the audio that would keep it busy is named as idle."""


def with_preset(defaults: GpuDefaults, options: OptionsT, needs_text: bool) -> OptionsT:
    """Fill in ``--preset`` for a new model: ``base`` if the corpus is large enough to train it."""
    if defaults.base_from_hours is None or not isinstance(options, PresetOptions):
        return options
    if options.preset or options.start_from or not options.data:
        return options
    hours = _estimate_hours(options, needs_text)
    if not hours:
        return options  # reading the corpus for the run will say what is wrong with it
    corpus = f"about {float(f'{hours:.2g}'):g} h of audio"
    if hours >= defaults.base_from_hours:
        say(f"On a GPU and with {corpus}, the preset is base. --preset chooses another.")
        _mention_mel_settings(options)
        return replace(options, preset="base")
    say(
        f"With {corpus}, the preset is small: on a GPU, base is the default from "
        f"{defaults.base_from_hours:g} h on. --preset chooses another."
    )
    return replace(options, preset="small")


def _mention_mel_settings(options: PresetOptions) -> None:
    """Point to ``--features``, since a synthesizer and its vocoder may get different presets."""
    if isinstance(options, MelOptions) and not options.features:
        say("Presets differ in their mel settings. --features MODEL takes another model's.")


def _estimate_hours(options: RunOptions, needs_text: bool) -> float:
    """Estimate the training set's length from a fixed sample of it. 0 if none of that is usable."""
    try:
        with redirect_stderr(io.StringIO()):  # the recipe reads it again, and says all this then
            sets = corpora.read_training_sets(options, needs_text)
    except UsageError:
        return 0.0
    utterances = sets.train.utterances
    if sets.is_held_out and isinstance(utterances, list):  # of many, those few do not count
        utterances = [*utterances, *sets.dev.utterances]
    sample = np.random.default_rng(0).permutation(len(utterances))[:_MEASURED_UTTERANCES]
    seconds = _usable_seconds([utterances[index] for index in sample])
    return seconds / max(len(sample), 1) * len(utterances) / 3600


def _usable_seconds(utterances: Sequence[Utterance]) -> float:
    seconds = 0.0
    for utterance in utterances:
        with suppress(audio.BadAudio):
            samples, sample_rate = audio.read(utterance.audio, _MAX_MEASURED_SECONDS)
            seconds += len(samples) / sample_rate
    return seconds


def grow_batch(defaults: GpuDefaults, recipe: Recipe, gpus: int) -> None:
    """Raise the recipe's default batch size until each GPU is busy, or too few updates remain."""
    if defaults.busy_seconds is None:
        return
    run_seconds = recipe.epochs * float(recipe.data.lengths.sum())
    largest = round(min(gpus * defaults.busy_seconds, run_seconds / defaults.least_updates))
    if largest > recipe.batch_seconds:
        say(
            f"To keep {gpus} GPU(s) busy, a step has {largest:g} s of audio instead of "
            f"{recipe.batch_seconds:g} s. --batch-seconds chooses another size."
        )
        if recipe.validate_every_steps:
            shrinkage = recipe.batch_seconds / largest
            recipe.validate_every_steps = int(recipe.validate_every_steps * shrinkage)
        recipe.batch_seconds = float(largest)

    seconds_each = recipe.batch_seconds / gpus
    if gpus > 1 and seconds_each < _IDLE_SHARE * defaults.busy_seconds:
        warn(
            f"Each of the {gpus} GPUs gets only {seconds_each:.1f} s of audio a step, since larger "
            "batches would leave this run too few updates. Fewer --devices may be as fast."
        )
