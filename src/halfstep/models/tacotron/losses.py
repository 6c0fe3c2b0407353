"""The Tacotrons' losses, guided attention, and a score for how well the attention aligns."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.models.tacotron import layouts
from halfstep.models.tacotron.synthesizer import Synthesizer, SynthesizerOutput
from halfstep.models.tacotron.tacotron1 import Tacotron
from halfstep.models.tacotron.tacotron2 import Tacotron2
from halfstep.ops.lengths import Lengths, lengths_on
from halfstep.runtime.trees import widen

_STOP_WEIGHT = 5.0
"""With the padding masked, only one step of an utterance says that it ends."""
_GUIDE_WIDTH = 0.2
_TEXT_REGIONS = 8
"""The alignment score counts how many of this many stretches of the text the attention visits."""


def reconstruction_loss(
    model: Synthesizer, spoken: SynthesizerOutput, mels: Tensor, lengths: Lengths
) -> tuple[Tensor, int | Tensor]:
    """Compute the model's published loss as a sum over frames, and count those frames."""
    total, count, _ = reconstruction_terms(model, spoken, mels, lengths)
    return total, count


def reconstruction_terms(
    model: Synthesizer, spoken: SynthesizerOutput, mels: Tensor, lengths: Lengths
) -> tuple[Tensor, int | Tensor, dict[str, Tensor]]:
    """Compute ``reconstruction_loss``, and the sums ``mel`` and ``stop`` that it is made of.

    ``mels (batch, frames, bands)`` is the target. Unless the model is masked, padding counts as it
    did in the original code.
    """
    spoken = widen(spoken)
    frames = spoken.mels.shape[1]
    positions = torch.arange(frames, device=mels.device)
    ends = _as_column(lengths, mels.device)
    errors = _mel_errors(model, spoken, mels)
    by_frame = {"mel": errors}
    if spoken.stops is not None:
        by_frame["stop"] = _stop_errors(model, spoken.stops, positions, ends)
        errors = errors + by_frame["stop"]

    skips_padding = not model.config.unmasked_loss if isinstance(model, Tacotron2) else model.masked
    computed = model.computed_lengths(lengths)
    if not skips_padding:
        ends = _as_column(layouts.as_the_longest(computed), mels.device)
    is_counted = positions < ends
    count = computed.sum() if isinstance(computed, Tensor) else sum(computed)
    terms = {name: (term.detach() * is_counted).sum() for name, term in by_frame.items()}
    return (errors * is_counted).sum(), count, terms


def _mel_errors(model: Synthesizer, spoken: SynthesizerOutput, mels: Tensor) -> Tensor:
    """Compute each frame's error before and after the postnet: ``(batch, frames)``."""
    targets = model.pad_mels(mels, frames=spoken.mels.shape[1])
    before = spoken.decoder_mels - targets
    after = spoken.mels - targets
    if isinstance(model, Tacotron2):
        errors = before.square() + after.square()
    elif isinstance(model, Tacotron) and model.config.speaker:  # SV2TTS's
        errors = before.abs() + (before.square() + after.square())
    else:
        errors = before.abs() + after.abs()
    return errors.mean(2)


def _stop_errors(model: Synthesizer, stops: Tensor, positions: Tensor, ends: Tensor) -> Tensor:
    """Compute each frame's cross-entropy, ``(batch, frames)``, from logits ``(batch, steps)``."""
    stops = stops.repeat_interleave(model.r, 1)[:, : len(positions)]
    first_to_stop = ends - 1
    positive_weight = None
    if model.masked:
        first_to_stop = first_to_stop // model.r * model.r  # all frames of the last step
        positive_weight = stops.new_full((), _STOP_WEIGHT)
    targets = (positions >= first_to_stop).to(stops)
    return F.binary_cross_entropy_with_logits(
        stops, targets, reduction="none", pos_weight=positive_weight
    )


def guided_attention_loss(attention: Tensor, steps: Lengths, symbols: Lengths) -> Tensor:
    """Sum the guided attention loss (Tachibana et al., 2018) over the real steps.

    ``attention`` is ``(batch, steps, symbols)``, and the other two have each row's real sizes.
    """
    _, most_steps, most_symbols = attention.shape
    device = attention.device
    symbol_counts = _as_column(symbols, device).clamp(min=1)  # a row of filler has none
    # How far through the speech each step is, and through the text each symbol.
    in_speech = torch.arange(0.5, most_steps, device=device) / _as_column(steps, device)
    in_text = torch.arange(0.5, most_symbols, device=device) / symbol_counts
    penalty = (in_speech[:, :, None] - in_text[:, None]).square()
    penalty = 1 - torch.exp(penalty / (-2 * _GUIDE_WIDTH**2))
    is_real = (in_speech < 1)[:, :, None]
    return (attention * penalty * is_real).sum()


def alignment_score(attention: Tensor) -> float:
    """Score one ``(steps, symbols)`` matrix from 0 to 1: how sharp it is, times how far it travels.

    The score is near 0 both for attention that is flat and for attention that is stuck.
    """
    steps, symbols = attention.shape
    peaks, peak_symbols = attention.max(1)
    sharpness = (peaks.mean().item() * symbols - 1) / max(symbols - 1, 1)
    regions = min(_TEXT_REGIONS, steps, symbols)
    visited_regions = len((peak_symbols * regions // symbols).unique())
    return max(sharpness, 0) * (visited_regions - 1) / max(regions - 1, 1)


def _as_column(lengths: Lengths, device: torch.device) -> Tensor:
    return lengths_on(device, lengths)[:, None]
