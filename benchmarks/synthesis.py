"""The synthesis models' speed against their reference implementations, and their memory.

All run on random data. Each public function returns rows of the table.
"""

import statistics
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from batch_limit import largest_batch_size
from operators import calls_per_frame
from timing import Row, median_and_range, ratios, time_in_turn
from torch import nn
from workloads import BANDS, tacotron1, tacotron_batch

from halfstep import Stepper
from halfstep.data.features.mel_settings import PUBLISHED
from halfstep.engine.autotune import precision_trial
from halfstep.engine.step.pass_config import PassConfig
from halfstep.models.ge2e import SpeakerEncoder, SpeakerEncoderConfig
from halfstep.models.tacotron.tacotron1 import TacotronConfig
from halfstep.models.tacotron.tacotron2 import Tacotron2, Tacotron2Config
from halfstep.models.wavernn import generation
from halfstep.models.wavernn.model import WaveRnn, WaveRnnConfig
from halfstep.recipes.hifigan.description import Description
from halfstep.recipes.hifigan.presets import PRESETS
from halfstep.recipes.hifigan.vocoder import HiFiGanVocoder
from halfstep.recipes.speaker_encoder import groups
from halfstep.recipes.tacotron import recipe as tacotron
from halfstep.recipes.tacotron.presets import SV2TTS

_TACOTRON_VARIANTS = {"fatchord's": TacotronConfig(), "SV2TTS's": SV2TTS}
_TACOTRON2_SYMBOLS = 148
"""As in torchaudio's Tacotron 2."""

_SPEAKER_ENCODER_BANDS = 40
_VOCODER_HOP = 275
_VOCODER_SAMPLE_RATE = 22050


def tacotron_speedup() -> list[Row]:
    """Time a Tacotron's step against its reference implementation's, each at its best precision."""
    precisions = precision_trial.candidates(torch.device("cpu"))
    rows = []
    for variant, config in _TACOTRON_VARIANTS.items():
        batch = tacotron_batch(clips=16, speaker_width=config.speaker)
        jobs = {}
        for precision in precisions:
            for implementation in ("reference", "optimised"):
                model = tacotron1(config, reference=implementation == "reference")
                optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
                stepper = Stepper(model, optimizer, tacotron.loss, precision, clip_norm=1.0)
                jobs[f"{implementation} {precision}"] = partial(stepper.step, batch)
        seconds = time_in_turn(jobs, rounds=2)

        fastest = {}
        for implementation in ("reference", "optimised"):
            series = [seconds[f"{implementation} {precision}"] for precision in precisions]
            fastest[implementation] = min(series, key=statistics.median)
        speedups = ratios(fastest["reference"], fastest["optimised"])
        measure = f"tacotron, {variant}: over its reference implementation"
        rows.append(Row(measure, median_and_range(speedups)))
    return rows


def operator_calls(peers_python: str) -> list[Row]:
    """Count the operator calls for each frame in our Tacotron 2 and in torchaudio's."""
    model = Tacotron2(Tacotron2Config(), _TACOTRON2_SYMBOLS, BANDS)

    def loss_of(frames: int) -> torch.Tensor:
        return tacotron.loss(model, tacotron_batch(clips=2, frames=frames)).total

    our_calls = calls_per_frame(loss_of)
    script = Path(__file__).with_name("operators.py")
    peer_calls = float(subprocess.check_output([peers_python, script], text=True))
    result = f"{our_calls:.0f}, and torchaudio's {peer_calls:.0f}"
    return [Row("tacotron2: operator calls a frame", result)]


def largest_batches() -> list[Row]:
    """Find Tacotron 2's and the speaker encoder's largest batch within a memory limit."""
    synthesizer = Tacotron2(Tacotron2Config(), _TACOTRON2_SYMBOLS, BANDS)
    encoder = SpeakerEncoder(SpeakerEncoderConfig(), _SPEAKER_ENCODER_BANDS)
    clips = _largest_by_precision(synthesizer, tacotron.loss, tacotron_batch, limit_bytes=1e9)
    speakers = _largest_by_precision(encoder, groups.loss, _speaker_batch, limit_bytes=5e8)
    return [
        Row("tacotron2: clips of 3 s in 1 GB", clips),
        Row("speaker-encoder: speakers in 0.5 GB", speakers),
    ]


def _speaker_batch(speakers: int) -> groups.Batch:
    crops_and_frames = (10, 160)
    mels = np.random.default_rng(0).normal(-6, 1, (*crops_and_frames, _SPEAKER_ENCODER_BANDS))
    mels = mels.astype(np.float32)
    one_for_each = [groups.Group(id="", speaker=number, mels=mels) for number in range(speakers)]
    return groups.collate(one_for_each, list(range(speakers)))


def _largest_by_precision(
    model: nn.Module, loss_fn: Callable, make_batch: Callable[[int], object], limit_bytes: float
) -> str:
    results = []
    for precision in ("fp32", "bf16", "fp16"):
        config = PassConfig().with_precision(precision)
        size = largest_batch_size(model, loss_fn, make_batch, config, limit_bytes)
        results.append(f"{precision} {size}")
    return ", ".join(results)


def vocoding() -> list[Row]:
    """Time WaveRNN's generation against its reference implementation's.

    There are twelve folds, as 6 s of audio gets with fatchord's settings. They are shorter than
    his, only to save time.
    """
    frames = 60
    model = WaveRnn(WaveRnnConfig(), BANDS).eval()
    mels = torch.rand(frames, BANDS)

    def generate(reference: bool) -> None:
        model.use_reference = reference
        generation.generate(model, mels, target=1320, overlap=55, generator=torch.Generator())

    jobs = {
        "reference": partial(generate, reference=True),
        "optimised": partial(generate, reference=False),
    }
    seconds = time_in_turn(jobs, rounds=3)
    speedups = ratios(seconds["reference"], seconds["optimised"])
    audio_seconds = frames * _VOCODER_HOP / _VOCODER_SAMPLE_RATE
    real_time_factors = [elapsed / audio_seconds for elapsed in seconds["optimised"]]
    return [
        Row("wavernn: generation over its reference implementation", median_and_range(speedups)),
        Row("wavernn: seconds to generate a second", median_and_range(real_time_factors)),
    ]


def hifigan_vocoding() -> list[Row]:
    """Time HiFi-GAN's presets on 4 s of mels, on one core."""
    audio_seconds = 4
    jobs = {}
    for name in ("small", "base"):
        preset = PRESETS[name]
        settings = PUBLISHED[preset.features]
        description = Description(
            generator=preset.generator, discriminators=preset.discriminators, mels=settings
        )
        model = nn.ModuleDict({"generator": description.make_generator()}).eval()
        noise = np.random.default_rng(0).normal(0, 0.1, audio_seconds * settings.sample_rate)
        mels = settings(noise.astype(np.float32))
        jobs[name] = partial(HiFiGanVocoder(description, model).vocode, mels)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        seconds = time_in_turn(jobs, rounds=3)
    finally:
        torch.set_num_threads(threads)
    rows = []
    for name, series in seconds.items():
        speeds = [audio_seconds / elapsed for elapsed in series]
        rows.append(Row(f"hifigan {name}: times real time on one core", median_and_range(speeds)))
    return rows
