"""The ``hifigan`` recipe: from a corpus, or from teacher-forced mels, to a ``Recipe``."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.optim import AdamW, Optimizer

from halfstep.checkpoint import weights
from halfstep.data.corpus.records import Utterance
from halfstep.engine.recipe import Recipe
from halfstep.models.hifigan.generator import GeneratorConfig
from halfstep.optim import muon
from halfstep.recipes.common import corpora, from_scratch
from halfstep.recipes.common.vocoder_clips import Crops, choose_settings
from halfstep.recipes.hifigan import scores
from halfstep.recipes.hifigan.crops import Clips, collate, fixed_shapes
from halfstep.recipes.hifigan.description import Description
from halfstep.recipes.hifigan.model import LOSSES, HiFiGan
from halfstep.recipes.hifigan.options import HiFiGanOptions
from halfstep.recipes.hifigan.presets import PRESETS, Preset, with_hop
from halfstep.recipes.hifigan.vocoder import HiFiGanVocoder
from halfstep.recipes.spec import GpuDefaults, RecipeSpec, ReplayParts
from halfstep.recipes.store import saved
from halfstep.recipes.store.saved import SavedModel
from halfstep.runtime.system.console import say

_NAME = "hifigan"
_BETAS = (0.8, 0.99)
_ADAMW_MODULES = ("detail", "harmonics", "shaping")
_CLIP_NORM = 1000.0
"""The original does not clip. This only catches a gradient that is far out of the ordinary."""


def build(options: HiFiGanOptions) -> Recipe:
    """Make all that a run trains with."""
    preset = PRESETS[from_scratch.preset_name(options)]
    folder, source = saved.starting_point(options, _NAME)
    description = _describe(folder, options)

    corpus, dev = corpora.for_training(options, needs_text=False)
    train = Clips(corpus.utterances, description, options)
    valid = Clips(dev.utterances, description, options)
    left_out_file = corpora.report_left_out((corpus, dev), train, valid, options)

    model = HiFiGan(description).to(options.device)
    optimizer = _make_optimizers(model, preset, options)
    if source:
        _warm_start(source, model, optimizer)

    def warm_up_steps(total_steps: int) -> int:
        if options.adversarial_from is not None:
            return options.adversarial_from
        return 0 if options.start_from else int(preset.warm_up_share * total_steps)

    def prepare(model: HiFiGan, step: int, total_steps: int) -> None:
        model.is_adversarial = step >= warm_up_steps(total_steps)

    def unranked_steps(total_steps: int) -> int:
        # The mel loss would favour a model from the warm-up, which sounds worse.
        steps = warm_up_steps(total_steps)
        return steps if steps < total_steps else 0

    data = Crops(train, preset.crop_frames).examples(collate)
    size = preset.plan.for_corpus(data.lengths.sum())
    return Recipe(
        model=model,
        optimizer=optimizer,
        loss=LOSSES,
        fixed_shapes=fixed_shapes,
        data=data,
        evaluate=partial(scores.validate, clips=valid) if len(valid) else None,
        objective="mel_loss",
        batch_seconds=size.batch_seconds,
        epochs=size.epochs,
        validate_every_steps=size.validate_every_steps,
        schedule=preset.schedule,
        clip_norm=_CLIP_NORM,
        scores_first=bool(options.start_from),
        prepare=prepare,
        unranked_steps=unranked_steps,
        illustrate=partial(scores.illustrate, clips=valid if len(valid) else train),
        files=description.to_files() | left_out_file,
    )


def _make_optimizers(
    model: HiFiGan, preset: Preset, options: HiFiGanOptions
) -> dict[str, Optimizer]:
    """Make both optimizers, in the order of their updates."""
    lr = preset.plan.lr_for(options, is_fine_tuned=options.start_from is not None)
    of_discriminators = AdamW(model.discriminators.parameters(), lr, _BETAS, fused=True)
    of_generator: Optimizer
    if preset.plan.muon:
        of_generator = muon.for_model(model.generator, lr, True, _ADAMW_MODULES)
    else:
        of_generator = AdamW(model.generator.parameters(), lr, _BETAS, fused=True)
    return {"d": of_discriminators, "g": of_generator}


def _warm_start(source: SavedModel, model: HiFiGan, optimizer: dict[str, Optimizer]) -> None:
    """Start from a model. One that was imported without its discriminators gets new ones."""
    if not any(name.startswith("discriminators.") for name in source.weights):
        say(f"{source.folder} has no discriminators, so they start from random weights.")
        source = replace(source, weights=weights.host_copies(model) | source.weights)
    source.warm_start(model, optimizer)


def _describe(folder: Path | None, options: HiFiGanOptions) -> Description:
    """Read the description of the model that the run continues, or make one from the flags."""
    if folder:
        return Description.read(folder)
    preset = PRESETS[from_scratch.preset_name(options)]
    settings = choose_settings(options, preset.features)
    generator = preset.generator
    if isinstance(generator, GeneratorConfig):
        generator = with_hop(generator, settings.hop)
    windows = tuple(2 * round(hops * settings.hop / 2) for hops in preset.resolutions)
    discriminators = replace(preset.discriminators, resolutions=windows)
    return Description(generator=generator, discriminators=discriminators, mels=settings)


def check(utterances: Sequence[Utterance], options: HiFiGanOptions) -> Clips:
    """Give the utterances that a run would train on, with the reasons why not the others."""
    folder, _ = saved.starting_point(options, _NAME)
    return Clips(utterances, _describe(folder, options), options)


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    """Make a run's model and losses, without its corpus."""
    return ReplayParts(HiFiGan(Description.read(run)).to(device), LOSSES)


SPEC = RecipeSpec(
    options=HiFiGanOptions,
    build=build,
    loaded=HiFiGanVocoder,
    defaults=saved.with_preset,
    on_gpus=GpuDefaults(base_from_hours=5, busy_seconds=5, least_updates=250_000),
    stores_lr=True,
    has_dropout=False,
    handles_start_from=True,
    check=check,
    needs_text=False,
    evaluate=scores.evaluate,
    for_replay=for_replay,
)
