"""The Tacotrons' losses, guided attention, and a score for how well the attention aligns."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.models.tacotron.synthesizer import Spoken, Synthesizer
from halfstep.models.tacotron.tacotron1 import Tacotron
from halfstep.models.tacotron.tacotron2 import Tacotron2
from halfstep.runtime.cuda.transfer import send
from halfstep.runtime.trees import widen

_STOP_WEIGHT = 5.0
"""With the padding masked, only one step of an utterance says that it ends."""
_GUIDE_WIDTH = 0.2
_PARTS_OF_TEXT = 8


def _column(lengths: Sequence[int], like: Tensor) -> Tensor:
    return send(torch.tensor(lengths), like.device)[:, None]


def reconstruction(
    model: Synthesizer, spoken: Spoken, mels: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, int]:
    """The model's published loss as a sum over frames, and their number.

    Unless the model is masked, padding counts as it did in the original code.
    """
    spoken, frames = widen(spoken), spoken.mels.shape[1]
    places, ends = torch.arange(frames, device=mels.device), _column(lengths, mels)
    rough, final = (x - model.padded(mels, frames) for x in (spoken.rough, spoken.mels))
    if isinstance(model, Tacotron2):
        errors, skips_padding = rough.square() + final.square(), not model.shape.unmasked_loss
    else:
        assert isinstance(model, Tacotron)
        errors = rough.abs() + (
            rough.square() + final.square() if model.shape.speaker else final.abs()
        )
        skips_padding = model.masked
    errors = errors.mean(2)
    if spoken.stops is not None:
        stops = spoken.stops.repeat_interleave(model.r, 1)[:, :frames]
        last = (ends - 1) // model.r * model.r if model.masked else ends - 1
        weight = stops.new_full((), _STOP_WEIGHT) if model.masked else None
        errors = errors + F.binary_cross_entropy_with_logits(
            stops, (places >= last).to(stops), reduction="none", pos_weight=weight
        )
    total = (errors * (places < ends) if skips_padding else errors).sum()
    return total, sum(lengths) if model.masked else errors.numel()


def off_diagonal(attention: Tensor, steps: Sequence[int], symbols: Sequence[int]) -> Tensor:
    """Guided attention (Tachibana et al., 2018), summed over the real steps."""
    _, most_steps, most_symbols = attention.shape
    time = torch.arange(0.5, most_steps, device=attention.device) / _column(steps, attention)
    text = torch.arange(0.5, most_symbols, device=attention.device) / _column(symbols, attention)
    cost = 1 - torch.exp((time[:, :, None] - text[:, None]).square() / (-2 * _GUIDE_WIDTH**2))
    return (attention * cost * (time < 1)[:, :, None]).sum()


def alignment(attention: Tensor) -> float:
    """From 0 to 1 for one ``(steps, symbols)`` matrix: how sharp it is, times how far it travels.

    It is near 0 both for attention that is flat and for attention that is stuck.
    """
    steps, symbols = attention.shape
    peaks, places = attention.max(1)
    parts = min(_PARTS_OF_TEXT, steps, symbols)
    sharpness = (peaks.mean().item() * symbols - 1) / max(symbols - 1, 1)
    return max(sharpness, 0) * (len((places * parts // symbols).unique()) - 1) / max(parts - 1, 1)
