"""The sizes of Tacotron, for one voice and for voice cloning."""

from dataclasses import replace

from halfstep.models.tacotron.tacotron1 import TacotronConfig
from halfstep.recipes.common.from_scratch import TrainingPlan
from halfstep.recipes.tacotron.reduction import Phase
from halfstep.recipes.tacotron.variant import SMALL_PLAN, TINY_PLAN, Preset

PRESETS = {
    "tiny": Preset(
        config=TacotronConfig(
            embedding=16,
            encoder_prenet=(16, 16),
            encoder=(2, 16, 16, 12),
            highways=1,
            prenet=(16, 16),
            attention=16,
            filters=4,
            taps=7,
            lstm=32,
            most_r=8,
            postnet=(2, 16, 16, 12),
        ),
        features="sv2tts",
        plan=TINY_PLAN,
        reduction_schedule=(Phase(r=6, until=0.3), Phase(r=4)),
    ),
    "small": Preset(
        config=TacotronConfig(
            embedding=96,
            encoder_prenet=(128, 64),
            encoder=(5, 64, 64, 64),
            highways=2,
            prenet=(128, 64),
            attention=96,
            filters=16,
            taps=15,
            lstm=192,
            most_r=8,
            postnet=(3, 64, 96, 48),
        ),
        features="sv2tts",
        plan=replace(SMALL_PLAN, steps=1500),
        reduction_schedule=(Phase(r=6, until=0.15), Phase(r=4, until=0.4), Phase(r=3)),
    ),
    "base": Preset(
        config=TacotronConfig(),
        features="fatchord",
        plan=TrainingPlan(muon=False, lr=1e-3, batch_seconds=210, steps=150_000, max_epochs=1500),
        reduction_schedule=(Phase(r=7, until=0.03), Phase(r=5, until=0.29), Phase(r=2)),
    ),
}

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

_BASE_FOR_CLONING = Preset(
    config=SV2TTS,
    features="sv2tts",
    plan=TrainingPlan(muon=False, lr=1e-3, batch_seconds=80, steps=300_000, max_epochs=1500),
    reduction_schedule=(Phase(r=2),),
)


def choose(name: str, speaker_size: int) -> Preset:
    """Give a preset, conditioned on speaker embeddings of this size unless it is 0.

    With embeddings, ``base`` is SV2TTS's synthesizer, and not fatchord's.
    """
    if not speaker_size:
        return PRESETS[name]
    preset = _BASE_FOR_CLONING if name == "base" else PRESETS[name]
    assert isinstance(preset.config, TacotronConfig)
    return replace(preset, config=replace(preset.config, speaker=speaker_size))
