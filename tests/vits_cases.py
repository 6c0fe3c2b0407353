"""A tiny VITS in training, and clips of noise for it."""

import numpy as np
import torch

from halfstep.data.text.piper_symbols import PiperSymbols
from halfstep.recipes.vits import speakers
from halfstep.recipes.vits.batches import Clip
from halfstep.recipes.vits.description import Description, piper_mels
from halfstep.recipes.vits.presets import PRESETS
from halfstep.recipes.vits.trainee import Trainee

TINY = PRESETS["tiny"]
MELS = piper_mels(16_000)


def voice_of(*names):
    """Make a tiny voice. The weights that start at zero do not, or they would hide others."""
    description = Description(
        config=TINY.config, front_end=PiperSymbols.of_letters("en"), mels=MELS
    )
    description = speakers.with_speakers(description, names)
    model = Trainee(description, TINY.training)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return description, model


def clip_of(frames, symbols, amplitude=0.1):
    rng = np.random.default_rng(frames)
    return Clip(
        id=f"clip of {frames}",
        symbol_ids=rng.integers(1, 20, symbols).tolist(),
        samples=amplitude * rng.uniform(-1, 1, frames * MELS.hop).astype(np.float32),
        frames=frames,
        first_frame=frames - TINY.training.slice_frames,
        speaker=frames % 2,
        seconds=frames / MELS.frames_per_second,
    )


def optimizers_of(model):
    voice = [p for name, p in model.named_parameters() if not name.startswith("discriminators")]
    return {
        "discriminator": torch.optim.AdamW(model.discriminators.parameters(), fused=True),
        "generator": torch.optim.AdamW(voice, fused=True),
    }
