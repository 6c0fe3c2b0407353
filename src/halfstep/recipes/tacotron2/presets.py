"""The sizes of Tacotron 2."""

from halfstep.models.tacotron.tacotron2 import Tacotron2Config
from halfstep.recipes.common.from_scratch import TrainingPlan
from halfstep.recipes.tacotron.variant import SMALL_PLAN, TINY_PLAN, Preset

PRESETS = {
    "tiny": Preset(
        config=Tacotron2Config(
            encoder=24,
            encoder_layers=1,
            prenet=16,
            attention_rnn=32,
            decoder_rnn=32,
            attention=16,
            filters=4,
            taps=7,
            postnet=16,
            postnet_layers=2,
            r=4,
        ),
        features="sv2tts",
        plan=TINY_PLAN,
    ),
    "small": Preset(
        config=Tacotron2Config(
            encoder=128,
            encoder_layers=3,
            prenet=96,
            attention_rnn=192,
            decoder_rnn=256,
            attention=48,
            filters=16,
            taps=15,
            postnet=96,
            postnet_layers=3,
            r=3,
            dropout=0.1,
        ),
        features="sv2tts",
        plan=SMALL_PLAN,
    ),
    "base": Preset(
        config=Tacotron2Config(),
        features="nvidia",
        plan=TrainingPlan(muon=False, lr=1e-3, batch_seconds=420, steps=100_000, max_epochs=1500),
    ),
}


def choose(name: str, speaker_size: int) -> Preset:
    """Give a preset. Tacotron 2 has one voice, so ``speaker_size`` is always 0."""
    return PRESETS[name]
