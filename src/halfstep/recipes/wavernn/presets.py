"""The sizes of WaveRNN."""

import itertools
from dataclasses import dataclass

from halfstep.models.wavernn.model import WaveRnnConfig
from halfstep.recipes.common.from_scratch import TrainingPlan


@dataclass(frozen=True, kw_only=True)
class Preset:
    """One size of WaveRNN, and how it is trained."""

    config: WaveRnnConfig
    features: str
    """The name of the default mel settings."""
    crop_frames: int
    """The length of a training example."""
    plan: TrainingPlan


PRESETS = {
    "tiny": Preset(
        config=WaveRnnConfig(
            factors=(5, 5, 8), mode="raw", bits=6, rnn=16, dense=16, channels=12, blocks=1, aux=8
        ),
        features="sv2tts",
        crop_frames=1,
        plan=TrainingPlan(muon=True, lr=4e-3, batch_seconds=0.2, steps=150, max_epochs=10),
    ),
    "small": Preset(
        config=WaveRnnConfig(
            factors=(5, 5, 8),
            mode="raw",
            bits=8,
            rnn=128,
            dense=128,
            channels=128,
            blocks=3,
            aux=128,
        ),
        features="sv2tts",
        crop_frames=1,
        plan=TrainingPlan(muon=True, lr=5e-3, batch_seconds=0.8, steps=3000, max_epochs=200),
    ),
    "base": Preset(
        config=WaveRnnConfig(),
        features="fatchord",
        crop_frames=5,
        plan=TrainingPlan(muon=False, lr=1e-4, batch_seconds=2.0, steps=1_000_000, max_epochs=2000),
    ),
}


def upsampling_factors(hop: int) -> tuple[int, ...]:
    """Split a hop length into up to three factors, as equal as it allows."""
    divisors = [number for number in range(1, hop + 1) if hop % number == 0]
    triples = []
    for first, second in itertools.combinations_with_replacement(divisors, 2):
        third, remainder = divmod(hop, first * second)
        if remainder == 0:
            triples.append((first, second, third))
    most_equal = min(triples, key=sum)
    return tuple(sorted(factor for factor in most_equal if factor > 1))
