"""Training transformers' Whisper without paying for the silence that fills its 30 s window.

The encoder attends to that silence, and has learnt to park attention on a few positions in it, the
*attention sinks*. So dropping it trains another model than the one that ``generate`` runs. Here the
sinks are kept, and the rest of the silence is represented by a random sample, each of whose keys
counts for as many as it represents.

The reference implementation is the transformers model. With all of the silence in the sample, the
result is the same.
"""

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from halfstep.runtime.cuda.transfer import send

_SINKS = 32
_SILENCE_SAMPLES = 96
_LENGTH_MULTIPLE = 16
"""More of the silence is sampled, until the encoder's length is a multiple of this."""

_SILENT_MEL = -0.7
_MEL_FRAMES_PER_POSITION = 2


@torch.no_grad()
def find_sinks(hf_model: Any) -> list[int]:
    """Find the positions of the window whose activations are largest when it is silent."""
    encoder = hf_model.model.encoder
    window = hf_model.config.max_source_positions
    shape = (1, hf_model.config.num_mel_bins, _MEL_FRAMES_PER_POSITION * window)
    norms: list[Tensor] = []

    def record_norms(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        norms.append(inputs[0].norm(dim=2))

    with encoder.layer_norm.register_forward_pre_hook(record_norms):
        encoder(torch.full(shape, _SILENT_MEL, device=hf_model.device))
    norm_by_position = norms[0][0]
    return sorted(norm_by_position.topk(min(_SINKS, window)).indices.tolist())


class _Selection(NamedTuple):
    """The positions of the window that the encoder computes."""

    positions: NDArray[np.int64]
    weights: NDArray[np.float64] | None
    """How many positions each represents, or ``None`` if they are the whole window."""


class Whisper(nn.Module):
    """The forward pass for training, on the parts of a transformers model.

    It shares them under their own names, so the state dicts are the same.
    """

    def __init__(self, hf_model: Any, sinks: Sequence[int]) -> None:
        super().__init__()
        encoder = nn.ModuleDict(dict(hf_model.model.encoder.named_children()))
        decoder = nn.ModuleDict(dict(hf_model.model.decoder.named_children()))
        self.model: Any = nn.ModuleDict({"encoder": encoder, "decoder": decoder})
        self.proj_out = hf_model.proj_out
        self.config = hf_model.config
        self.sinks = list(sinks)
        self.silence_samples: int | None = _SILENCE_SAMPLES
        """How many positions represent the silence. ``None`` takes them all."""

    def forward(self, mels: Tensor, tokens: Tensor, scored: Tensor) -> Tensor:
        """Compute the logits after some of the ``tokens (batch, length)``: ``(scored, classes)``.

        ``scored`` holds indices into the flattened tokens. ``mels (batch, bands, frames)`` is the
        whole window, or its start with at least 8 silent frames at the end.
        """
        memory, key_bias = self._encode(mels)
        decoder = self.model.decoder
        length = tokens.shape[1]
        x = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[:length]
        x = F.dropout(x, self.config.dropout, self.training)
        causal_mask = x.new_full((1, 1, length, length), -math.inf).triu(1)
        for layer in self._layers_to_run(decoder.layers, self.config.decoder_layerdrop):
            x = layer(x, causal_mask, encoder_hidden_states=memory, encoder_attention_mask=key_bias)
            x = _hidden_states(x)
        x = decoder.layer_norm(x.flatten(0, 1).index_select(0, scored))
        # Logits near 20 lose 6% in bf16, and on a CPU casting the vocabulary costs what it saves.
        with torch.autocast("cpu", enabled=False):
            logits: Tensor = self.proj_out(x)
        return logits

    def _encode(self, mels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Encode the selected positions: ``(batch, positions, width)``, and their keys' bias."""
        encoder = self.model.encoder
        window = self.config.max_source_positions
        stem = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mels)))).mT
        stem_length = stem.shape[1]
        positions, weights = self._select_positions(stem_length, window)

        # Over silence the convolutions give one value, but for the window's very edge.
        edge_row = stem_length - 1
        silent_row = stem_length - 2
        stem_rows = np.where(positions == window - 1, edge_row, positions.clip(max=silent_row))
        indices = send(torch.from_numpy(np.stack([stem_rows, positions])), mels.device)
        x = stem.index_select(1, indices[0]) + encoder.embed_positions.weight[indices[1]]
        x = F.dropout(x, self.config.dropout, self.training)

        key_bias = None
        if weights is not None:
            # Adding log(n) to a key's score counts it n times in the softmax.
            key_bias = send(torch.from_numpy(np.log(weights)).to(x.dtype), x.device)
            key_bias = key_bias[None, None, None]
        for layer in self._layers_to_run(encoder.layers, self.config.encoder_layerdrop):
            x = _hidden_states(layer(x, key_bias))
        return encoder.layer_norm(x), key_bias

    def _select_positions(self, speech_length: int, window: int) -> _Selection:
        """Keep the speech, the sinks and the window's edge, and sample the other silence evenly."""
        whole_window = _Selection(np.arange(window), weights=None)
        if not self.silence_samples:
            return whole_window
        is_kept = np.arange(window) < speech_length
        is_kept[[*self.sinks, -1]] = True
        kept = np.flatnonzero(is_kept)
        silence = np.flatnonzero(~is_kept)
        length = math.ceil((len(kept) + self.silence_samples) / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
        count = length - len(kept)
        if len(silence) < 2 * count:
            return whole_window

        # One draw from each of ``count`` equal stretches.
        stretch = len(silence) / count
        draws = ((np.arange(count) + np.random.random(count)) * stretch).astype(int)
        return _Selection(
            positions=np.concatenate([kept, silence[draws]]),
            weights=np.repeat([1.0, stretch], [len(kept), count]),
        )

    def _layers_to_run(self, layers: nn.ModuleList, layerdrop: float) -> list[nn.Module]:
        if not self.training:
            return list(layers)
        return [layer for layer in layers if random.random() >= layerdrop]


def _hidden_states(layer_output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Unwrap a layer's output, which is a tuple in some versions of transformers."""
    return layer_output[0] if isinstance(layer_output, tuple) else layer_output
