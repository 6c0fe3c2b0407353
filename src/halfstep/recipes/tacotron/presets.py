"""The sizes of both Tacotrons, and the schedule of the reduction factor."""

import math
from dataclasses import dataclass, replace

from halfstep.models.tacotron.tacotron1 import TacotronConfig
from halfstep.models.tacotron.tacotron2 import Tacotron2Config
from halfstep.recipes.common.sizes import Plan
from halfstep.runtime.errors import UsageError

Shape = Tacotron2Config | TacotronConfig
Phases = tuple[tuple[int, float], ...]
"""Each ``r`` with the step that it lasts until, or if that is under 1, the share of the run."""


@dataclass(frozen=True)
class Preset:
    shape: Shape
    features: str
    plan: Plan
    phases: Phases = ()


_TINY = Plan(muon=True, lr=4e-3, batch_seconds=12, steps=150, most_epochs=40)
_SMALL = Plan(muon=True, lr=3e-3, batch_seconds=36, steps=2400, most_epochs=400)

SV2TTS = TacotronConfig(
    embedding=512,
    encoder_prenet=(256, 256),
    encoder=(5, 256, 256, 128),
    speaker=256,
    prenet=(256, 256),
    attention=128,
    lstm=1024,
    postnet=(5, 512, 512, 256),
    dropout_always=(True, True),
)

PRESETS = {
    "tacotron2": {
        "tiny": Preset(Tacotron2Config(24, 1, 16, 32, 32, 16, 4, 7, 16, 2, r=4), "sv2tts", _TINY),
        "small": Preset(
            Tacotron2Config(128, 3, 96, 192, 256, 48, 16, 15, 96, 3, r=3, dropout=0.1),
            "sv2tts",
            _SMALL,
        ),
        "base": Preset(Tacotron2Config(), "nvidia", Plan(False, 1e-3, 420, 100_000, 1500)),
    },
    "tacotron": {
        "tiny": Preset(
            TacotronConfig(
                16, (16, 16), (2, 16, 16, 12), 1, 0, (16, 16), 16, 4, 7, 32, 8, (2, 16, 16, 12)
            ),
            "sv2tts",
            _TINY,
            ((6, 0.3), (4, math.inf)),
        ),
        "small": Preset(
            TacotronConfig(
                96, (128, 64), (5, 64, 64, 64), 2, 0, (128, 64), 96, 16, 15, 192, 8, (3, 64, 96, 48)
            ),
            "sv2tts",
            replace(_SMALL, steps=1500),
            ((6, 0.15), (4, 0.4), (3, math.inf)),
        ),
        "base": Preset(
            TacotronConfig(),
            "fatchord",
            Plan(False, 1e-3, 210, 150_000, 1500),
            ((7, 0.03), (5, 0.29), (2, math.inf)),
        ),
    },
}


def preset(recipe: str, name: str, speaker: int) -> Preset:
    """For embeddings of the size ``speaker``, if that is not 0."""
    found = PRESETS[recipe][name]
    if speaker and name == "base":
        found = Preset(SV2TTS, "sv2tts", Plan(False, 1e-3, 80, 300_000, 1500), ((2, math.inf),))
    if speaker and isinstance(found.shape, TacotronConfig):
        found = replace(found, shape=replace(found.shape, speaker=speaker))
    return found


def parse_phases(text: str, most_r: int) -> Phases:
    try:
        *early, [last] = (list(map(int, part.split(":"))) for part in text.split(","))
        phases = (*((r, float(until)) for r, until in early), (last, math.inf))
    except ValueError:
        phases = ()
    ends = [until for _, until in phases]
    if not phases or ends != sorted(ends) or not all(1 <= r <= most_r for r, _ in phases):
        raise UsageError(
            f"--reduction is a number from 1 to {most_r}, or such numbers with the steps that they "
            f"last until, as in 7:10000,5:100000,2. It is not '{text}'."
        )
    return phases


def r_at(phases: Phases, step: int, total: int) -> int:
    return next(r for r, until in phases if step < (until * total if until < 1 else until))
