"""Which positions of Whisper's window the encoder computes, and how much each of them counts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from halfstep.runtime.cuda.shapes import round_up

MEL_FRAMES_PER_POSITION = 2

_SINKS = 32
_LENGTH_MULTIPLE = 16
"""More of the silence is sampled, until the encoder's length is a multiple of this."""
_SILENT_MEL = -0.7


@torch.no_grad()
def find_sinks(hf_model: Any) -> list[int]:
    """Find the positions of the window whose activations are largest when it is silent."""
    encoder = hf_model.model.encoder
    window = hf_model.config.max_source_positions
    shape = (1, hf_model.config.num_mel_bins, MEL_FRAMES_PER_POSITION * window)
    norms: list[Tensor] = []

    def record_norms(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        norms.append(inputs[0].norm(dim=2))

    with encoder.layer_norm.register_forward_pre_hook(record_norms):
        encoder(torch.full(shape, _SILENT_MEL, device=hf_model.device))
    norm_by_position = norms[0][0]
    return sorted(norm_by_position.topk(min(_SINKS, window)).indices.tolist())


class Selection(NamedTuple):
    """The positions of the window that the encoder computes."""

    positions: NDArray[np.int64]
    log_weights: NDArray[np.float64] | None
    """The log of how many positions each represents, or ``None`` if they are the whole window.

    Added to a key's score, it counts the key that many times in the softmax.
    """

    def padded(self, length: int) -> "Selection":
        """Add positions that count for nothing."""
        if self.log_weights is None:
            return self
        filler = length - len(self.positions)
        return Selection(
            positions=np.concatenate([self.positions, np.arange(filler)]),
            log_weights=np.concatenate([self.log_weights, np.full(filler, -np.inf)]),
        )


class Sampler(NamedTuple):
    """Keeps the speech, the sinks and the window's edge, and samples the other silence evenly."""

    window: int
    sinks: Sequence[int]
    samples: int | None
    """About how many positions represent the silence. ``None`` takes them all."""

    def most_positions(self, speech_length: int) -> int:
        """Give the length of a sampled selection. Less speech never has a longer one."""
        kept = np.count_nonzero(self._is_kept(speech_length))
        return round_up(int(kept) + (self.samples or 0), _LENGTH_MULTIPLE)

    def draw(self, speech_length: int) -> Selection:
        """Draw the positions for a batch whose speech lies in the first ``speech_length``."""
        is_kept = self._is_kept(speech_length)
        kept = np.flatnonzero(is_kept)
        silence = np.flatnonzero(~is_kept)
        count = self.most_positions(speech_length) - len(kept)
        if not self.samples or len(silence) < 2 * count:
            return Selection(np.arange(self.window), log_weights=None)

        # One draw from each of ``count`` equal stretches.
        stretch = len(silence) / count
        draws = ((np.arange(count) + np.random.random(count)) * stretch).astype(int)
        return Selection(
            positions=np.concatenate([kept, silence[draws]]),
            log_weights=np.repeat(np.log([1.0, stretch]), [len(kept), count]),
        )

    def _is_kept(self, speech_length: int) -> NDArray[np.bool_]:
        is_kept = np.arange(self.window) < speech_length
        is_kept[[*self.sinks, -1]] = True
        return is_kept
