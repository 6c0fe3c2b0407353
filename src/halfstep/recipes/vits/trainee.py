"""A VITS in training: with its discriminators, its spectrograms, and the run's stage."""

import torch
from torch import Tensor, nn

from halfstep.models.hifigan.discriminators import Discriminators
from halfstep.models.vits import TRAINING_ONLY, Gaussian, Vits
from halfstep.recipes.common.adversarial import LogMels
from halfstep.recipes.vits.description import Description
from halfstep.recipes.vits.stages import Stage, Training

_POWER_FLOOR = 1e-6
# About the mean and the deviation of speech's log magnitudes.
_LOG_CENTRE = -2.5
_LOG_SCALE = 2.0


class Trainee(Vits):
    """Its state dict is a voice's, with ``discriminators`` and ``stage`` added."""

    def __init__(self, description: Description, training: Training) -> None:
        super().__init__(description.config)
        self.discriminators = Discriminators(training.discriminators)
        self.log_mels = LogMels(description.mels, _POWER_FLOOR)
        self.slice_frames = training.slice_frames
        if training.keeps_text_encoder:
            self.enc_p.emb.requires_grad_(False)
            self.enc_p.encoder.requires_grad_(False)
            for name, parameter in self.named_parameters():
                if _predicts_durations(name):
                    parameter.requires_grad_(False)
        self.stage = nn.Buffer(torch.tensor(int(Stage.JOINT)))
        self.stage_number = int(Stage.JOINT)
        """A copy of ``stage`` that a GPU need not be asked for."""
        self._frozen_for_the_stage: tuple[str, ...] = ()
        self.register_load_state_dict_post_hook(_read_stage)  # type: ignore[no-untyped-call]

    def set_stage(self, stage: Stage) -> None:
        """Enter a stage, and freeze what it must not change. What the user froze stays frozen."""
        if stage == self.stage_number:
            return
        self.stage_number = int(stage)
        self.stage.fill_(int(stage))
        for name in self._frozen_for_the_stage:
            self.get_parameter(name).requires_grad_(True)
        self._frozen_for_the_stage = tuple(
            name
            for name, parameter in self.named_parameters()
            if parameter.requires_grad and _is_frozen(name, stage)
        )
        for name in self._frozen_for_the_stage:
            self.get_parameter(name).requires_grad_(False)

    def magnitudes(self, samples: Tensor) -> Tensor:
        """Turn ``(batch, samples)`` into a ``(batch, bins, frames)`` spectrogram in fp32."""
        spectrogram: Tensor = self.log_mels.spectrogram(samples)
        return spectrogram.mT

    def posterior(self, magnitudes: Tensor, mask: Tensor, speaker: Tensor | None) -> Gaussian:
        """Give the distribution of the latents behind a spectrogram."""
        inputs = magnitudes
        if self.config.posterior_input == "logs":
            inputs = (magnitudes.log() - _LOG_CENTRE) / _LOG_SCALE
        distribution: Gaussian = self.enc_q(inputs, mask, speaker)
        return distribution


def _is_frozen(name: str, stage: Stage) -> bool:
    """Tell whether a weight is kept as it is, though the stage's gradient passes through it."""
    if stage == Stage.POSTERIOR:
        return _predicts_durations(name)
    return stage == Stage.WARM_UP and name.startswith("dec.")


def _predicts_durations(name: str) -> bool:
    """Tell whether a weight is in the part of the duration predictor that speaking uses."""
    return name.startswith("dp.") and not name.startswith(TRAINING_ONLY)


def _read_stage(model: Trainee, _incompatible_keys: object) -> None:
    model.set_stage(Stage(int(model.stage)))
