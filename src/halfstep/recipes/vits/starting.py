"""How a run starts: its weights from another voice, and its two optimizers."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfstep.checkpoint import weights as stored_weights
from halfstep.checkpoint.codec import Tensors
from halfstep.models.vits import TRAINING_ONLY
from halfstep.optim import muon
from halfstep.recipes.common.from_scratch import TrainingPlan
from halfstep.recipes.vits import speakers
from halfstep.recipes.vits.clips import Clips
from halfstep.recipes.vits.options import VitsOptions
from halfstep.recipes.vits.preparation import Prepared
from halfstep.recipes.vits.stages import Training
from halfstep.recipes.vits.trainee import Trainee
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

_SYMBOLS = "enc_p.emb.weight"
_CLIPS_FOR_THE_LEVEL = 6
_GAIN_RANGE = (0.03, 4.0)
"""The gain comes before the decoder's tanh, which more would saturate."""

# The paper's AdamW.
_BETAS = (0.8, 0.99)
_EPSILON = 1e-9
_WEIGHT_DECAY = 0.01

_ENDS = ("emb", "proj", "post", "conv_post", "emb_g")
"""The last part of the names of the modules that never get Muon's update."""
_NEW_PARTS_LR_FACTOR = 2.5
_TEXT_ENCODER_LR_FACTOR = 0.25
"""A small corpus has little to teach about a language, and could make the voice forget much."""


def load_source(model: Trainee, prepared: Prepared) -> None:
    """Copy the weights of the voice in ``--from``. What it lacks keeps its random ones."""
    source = prepared.source
    assert source is not None
    initial = model.state_dict()
    weights = speakers.fitted(source.weights, source.description, prepared.speaker_names, initial)
    lacking = [part for part in (*TRAINING_ONLY, "discriminators.") if not _has(weights, part)]
    weights = {
        name: x for name, x in initial.items() if name.startswith((*lacking, "stage"))
    } | weights
    if _SYMBOLS in weights:
        weights[_SYMBOLS] = torch.cat(
            [weights[_SYMBOLS], initial[_SYMBOLS][len(weights[_SYMBOLS]) :]]
        )
    problem = stored_weights.mismatch(model, weights)
    if problem:
        raise UsageError(f"The weights in --from do not fit its own description: {problem}.")
    model.load_state_dict(weights)
    if not source.has("enc_q"):
        torch.nn.init.zeros_(model.enc_q.proj.weight)
    if not source.has("enc_q") and source.training is None:  # a run has its corpus's level
        _match_level(model, prepared.clips)


def _has(weights: Tensors, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in weights)


@torch.no_grad()
def _match_level(model: Trainee, clips: Clips) -> None:
    """Scale the decoder's output to the corpus's level, which all its layers would else bend to."""
    model.eval()
    ratios = []
    for index in range(0, len(clips), len(clips) // _CLIPS_FOR_THE_LEVEL + 1):
        clip = clips.clip(index, place=0)
        speaker = torch.tensor([clip.speaker])
        text = torch.tensor([clip.symbol_ids])
        noise_scale = clips.description.noise_scale
        latents = model.latents(
            text, torch.tensor([text.shape[1]]), speaker, noise_scale=noise_scale
        )
        [spoken] = model.decode(latents, speaker)
        ratios.append(float(clip.samples.std()) / max(float(spoken.std()), 1e-6))
    gain = float(np.clip(np.median(ratios), *_GAIN_RANGE))
    model.dec.conv_post.weight.mul_(gain)
    say(f"The voice's level is changed by {20 * np.log10(gain):+.0f} dB, towards the recordings'.")
    model.train()


def optimizers(
    model: Trainee, plan: TrainingPlan, training: Training, options: VitsOptions
) -> dict[str, torch.optim.Optimizer]:
    """Make the optimizers of the discriminators and of the voice, in the order of a step."""
    lr = options.lr or plan.lr
    groups: dict[tuple[float, bool], list[Tensor]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if name.startswith("discriminators.") or not parameter.requires_grad:
            continue
        is_new = training.posterior_steps > 0 and name.startswith(TRAINING_ONLY)
        factor = 1.0
        if is_new:
            factor = _NEW_PARTS_LR_FACTOR
        elif options.start_from and name.startswith("enc_p.encoder."):
            factor = _TEXT_ENCODER_LR_FACTOR
        wants_muon = plan.muon or (is_new and name.startswith("enc_q."))
        is_hidden = muon.is_matrix(parameter) and name.split(".")[-2] not in _ENDS
        groups[factor, wants_muon and is_hidden].append(parameter)

    voice_groups: list[dict[str, Any]] = [
        {"params": parameters, "lr": lr * factor, "orthogonal": is_orthogonal}
        for (factor, is_orthogonal), parameters in groups.items()
    ]
    if any(group["orthogonal"] for group in voice_groups):
        voice: torch.optim.Optimizer = muon.Muon(voice_groups, lr=lr, weight_decay=0.0)
    else:
        voice = _adamw(voice_groups, lr)
    discriminators = _adamw([{"params": list(model.discriminators.parameters())}], lr)
    return {"discriminator": discriminators, "generator": voice}


def _adamw(groups: list[dict[str, Any]], lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, lr, _BETAS, _EPSILON, _WEIGHT_DECAY, fused=True)
