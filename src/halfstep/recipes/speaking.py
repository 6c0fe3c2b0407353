"""``speak``, ``vocode`` and ``embed``."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from halfstep.data import audio
from halfstep.data.audio import BadAudio, Floats
from halfstep.engine.options import Options
from halfstep.recipes import using
from halfstep.recipes.common import mels
from halfstep.recipes.speaker_encoder.encoder import FEATURES, Encoder
from halfstep.recipes.tacotron import recipe as tacotron
from halfstep.recipes.tacotron.voice import Voice
from halfstep.recipes.wavernn.vocoder import Vocoder
from halfstep.runtime import seeding
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import say, track

MAX_SECONDS = 3600

_PAUSE_SECONDS = 0.25
_SILENCE = 1e-4


def speak(
    model: Path, text: str, vocoder: Path | None, samples: Sequence[Path], options: Options
) -> tuple[Floats, int]:
    """The speech and its rate. ``samples`` are recordings of the voice to speak in."""
    voice: Voice = using.load(model, options, kinds=("tacotron2", "tacotron"))
    settings, seed, render = voice.described.mels, options.seed or 0, None
    if vocoder:
        render = using.load(vocoder, Options(device=options.device), kinds=("wavernn",))
        remedy = f"Train a vocoder with --features {model}."
        mels.require_alike(settings, render.described.mels, f"{model} and {vocoder}", remedy)
    speaker, device = _speaker(voice, model, samples, options), voice.model.frames.weight.device
    sentences, spoken = voice.sentences(text), list[Floats]()
    for number, (cleaned, symbols) in enumerate(track(sentences, len(sentences), "Speaking")):
        with seeding.seeded(seeding.derive(seed, number), device), using.in_fp32(voice.model):
            said = voice.say(cleaned, symbols, speaker)
        if not said.stopped:
            seconds = len(said.mels) / settings.frames_per_second
            say(
                f"The decoder failed to stop, and was cut off after {seconds:.1f} s, in: "
                f"{cleaned[:80]!r}. Train it for longer, or try another --seed."
            )
        spoken.append(said.mels)
    pause = np.zeros(int(_PAUSE_SECONDS * settings.sample_rate), np.float32)
    waves = (
        _vocoded(render, spoken, seed)
        if render
        else [settings.griffin_lim(m, seed) for m in spoken]
    )
    return np.concatenate(
        [part for wave in waves for part in (pause, wave)][1:]
    ), settings.sample_rate


def _vocoded(vocoder: Vocoder, sentences: list[Floats], seed: int) -> list[Floats]:
    """Many sentences at once, since more folds make a wider batch."""
    hop = vocoder.described.mels.hop
    whole = vocoder(np.concatenate(sentences), seed)
    return np.split(whole, np.cumsum([len(part) * hop for part in sentences])[:-1])


def _speaker(voice: Voice, model: Path, samples: Sequence[Path], options: Options) -> Floats | None:
    if bool(samples) != bool(voice.described.speaker):
        raise UsageError(
            f"{model} speaks in one voice only. For --voice, train tacotron with --encoder."
            if samples
            else f"{model} speaks in any voice. Give a recording of one, with --voice FILE."
        )
    device = str(hardware.pick_device(options.device))
    if (
        encoder := tacotron.encoder_of(
            voice.folder, Options(device=device, encoder=options.encoder)
        )
    ) is None:
        return None
    try:
        mean = np.mean([embed(encoder, (last := path)) for path in samples], axis=0)
    except BadAudio as cause:
        raise UsageError(f"Cannot take the voice from {last}: {cause}.") from None
    return np.asarray(mean / np.linalg.norm(mean), np.float32)


def embed(encoder: Encoder, path: Path) -> Floats:
    """It raises ``BadAudio``."""
    samples = audio.resample(*audio.read(path, MAX_SECONDS), FEATURES.sample_rate)
    if np.abs(samples).max(initial=0) < _SILENCE:
        raise BadAudio("it is silent")
    features = FEATURES(samples).astype(np.float16).astype(np.float32)  # as the cache stores them
    embedding: Floats = encoder.embed([features])[0]
    return embedding


def resynthesizer(model: Path, options: Options) -> Callable[[Path], tuple[Floats, int]]:
    """A function from a mel or audio file to speech and its rate. It raises ``BadAudio``."""
    vocoder: Vocoder = using.load(model, options, kinds=("wavernn",))
    settings = vocoder.described.mels

    def vocode(path: Path) -> tuple[Floats, int]:
        if path.suffix.lower() == ".npy":
            return vocoder(settings.load(path), options.seed or 0), settings.sample_rate
        samples = audio.resample(*audio.read(path, MAX_SECONDS), settings.sample_rate)
        return vocoder(settings(samples), options.seed or 0)[: len(samples)], settings.sample_rate

    return vocode
