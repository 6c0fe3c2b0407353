"""VITS (Kim et al., 2021): text to samples in one model. Its weights have Piper's names."""

from halfstep.models.vits.config import QUALITIES, VitsConfig
from halfstep.models.vits.layers import Gaussian, length_mask
from halfstep.models.vits.model import TRAINING_ONLY, Latents, Vits

__all__ = ["QUALITIES", "TRAINING_ONLY", "Gaussian", "Latents", "Vits", "VitsConfig", "length_mask"]
