"""The synthesis models against their plain twins, and their memory. All on random data."""

import statistics
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import in_turn, largest, ratios, spread
from operators import calls_a_frame

from halfstep import Stepper
from halfstep.engine.autotune import precision_trial
from halfstep.engine.step.runner import PassConfig
from halfstep.models.ge2e import SpeakerEncoder, SpeakerEncoderConfig
from halfstep.models.tacotron.tacotron1 import Tacotron, TacotronConfig
from halfstep.models.tacotron.tacotron2 import Tacotron2, Tacotron2Config
from halfstep.models.wavernn import generation
from halfstep.models.wavernn.model import WaveRnn, WaveRnnConfig
from halfstep.recipes.speaker_encoder import groups
from halfstep.recipes.tacotron import recipe as tacotron
from halfstep.recipes.tacotron.clips import Batch
from halfstep.recipes.tacotron.presets import SV2TTS

VARIANTS = {"fatchord's": TacotronConfig(), "SV2TTS's": SV2TTS}


def sentences(clips: int, frames: int = 240, symbols: int = 45, speaker: int = 0) -> Batch:
    """About 3 s each, as LJ Speech has them."""
    lengths = [frames - 2 * (clip % 16) for clip in range(clips)]
    text, mels = torch.randint(1, 60, (clips, symbols)), torch.randn(clips, frames, 80)
    speakers = torch.randn(clips, speaker) if speaker else None
    return Batch(text, [symbols] * clips, mels, lengths, speakers, [""] * clips, [3.0] * clips)


def stepping(model, precision: str, batch, device: str = "cpu", loss=tacotron.loss):
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-4, fused=True)
    return partial(Stepper(model, optimizer, loss, precision, clip_norm=1.0).step, batch)


def first_tacotron(shape: TacotronConfig, plain: bool = False) -> Tacotron:
    model = Tacotron(shape, 66, 80)
    model.plain = plain
    model.set_r(2)
    return model


def twins() -> list[tuple[str, str]]:
    rows, precisions = [], precision_trial.candidates(torch.device("cpu"))
    for name, shape in VARIANTS.items():
        batch = sentences(16, speaker=shape.speaker)
        jobs = {
            (plain, precision): stepping(first_tacotron(shape, plain), precision, batch)
            for precision in precisions
            for plain in (True, False)
        }
        times = in_turn(jobs, 2)
        best = {
            plain: min((times[plain, precision] for precision in precisions), key=statistics.median)
            for plain in (True, False)
        }
        rows.append(
            (f"tacotron, {name}: over its plain twin", spread(ratios(best[True], best[False])))
        )
    return rows


def operator_calls(peers_python: str) -> list[tuple[str, str]]:
    model = Tacotron2(Tacotron2Config(), 148, 80)
    ours = calls_a_frame(lambda frames: tacotron.loss(model, sentences(2, frames)).total)
    script = Path(__file__).with_name("operators.py")
    theirs = subprocess.run(
        [peers_python, script], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    return [
        ("tacotron2: operator calls a frame", f"{ours:.0f}, and torchaudio's {float(theirs):.0f}")
    ]


def largest_batches() -> list[tuple[str, str]]:
    def speakers(count: int) -> groups.Batch:
        mels = np.random.default_rng(0).normal(-6, 1, (10, 160, 40)).astype(np.float32)
        return groups.collate([groups.Group("", n, mels) for n in range(count)], list(range(count)))

    cases = {
        "tacotron2: clips of 3 s in 1 GB": (
            Tacotron2(Tacotron2Config(), 148, 80),
            tacotron.loss,
            sentences,
            1e9,
        ),
        "speaker-encoder: speakers in 0.5 GB": (
            SpeakerEncoder(SpeakerEncoderConfig(), 40),
            groups.loss,
            speakers,
            5e8,
        ),
    }
    return [
        (
            name,
            ", ".join(
                f"{p} {largest(model, loss, make, PassConfig().at(p), limit)}"
                for p in ("fp32", "bf16", "fp16")
            ),
        )
        for name, (model, loss, make, limit) in cases.items()
    ]


def vocoding(device: str = "cpu") -> list[tuple[str, str]]:
    """Twelve folds, as 6 s of audio gets with fatchord's. They are short, to save time only."""
    model, mels = WaveRnn(WaveRnnConfig(), 80).to(device).eval(), torch.rand(60, 80, device=device)

    def generate(plain: bool) -> None:
        model.plain = plain
        generation.generate(model, mels, 1320, 55, torch.Generator())

    times = in_turn({plain: partial(generate, plain) for plain in (True, False)}, 3, device)
    factors = [seconds / (60 * 275 / 22050) for seconds in times[False]]
    return [
        ("wavernn: generation over a plain loop", spread(ratios(times[True], times[False]))),
        ("wavernn: seconds to generate a second", spread(factors)),
    ]
