"""The RNN-T and TDT losses, fused with the joiner. ``reference`` says what they compute."""

from halfstep.ops.transducer.joiner import ACTIVATIONS, Joiner
from halfstep.ops.transducer.losses import rnnt_losses, tdt_losses

__all__ = ["ACTIVATIONS", "Joiner", "rnnt_losses", "tdt_losses"]
