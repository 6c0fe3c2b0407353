"""Training transformers' Whisper without paying for the silence that fills its 30 s window.

The encoder attends to that silence, and has learnt to park attention on a few places in it, so
cutting it off trains another model than the one that ``generate`` runs. Here those places are kept,
and the rest of the silence is represented by a random sample, each of whose keys counts for as many
as it stands for. With all of it in the sample, the result is the stock model's.
"""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.runtime.cuda.transfer import send

SINKS = 32
SAMPLED = 96

_SILENT_MEL = -0.7


@torch.no_grad()
def find_sinks(stock: Any) -> list[int]:
    """The places of the window whose activations are largest when it is silent."""
    encoder, norms = stock.model.encoder, []
    shape = 1, stock.config.num_mel_bins, 2 * stock.config.max_source_positions
    with encoder.layer_norm.register_forward_pre_hook(lambda _, x: norms.append(x[0].norm(dim=2))):
        encoder(torch.full(shape, _SILENT_MEL, device=stock.device))
    places: list[int] = norms[0][0].topk(min(SINKS, shape[2] // 2)).indices.tolist()
    return sorted(places)


class Whisper(nn.Module):
    """Shares the stock model's parts under their own names, so the state dicts are the same."""

    def __init__(self, stock: Any, sinks: Sequence[int]) -> None:
        super().__init__()
        halves = {"encoder": stock.model.encoder, "decoder": stock.model.decoder}
        self.model: Any = nn.ModuleDict(
            {name: nn.ModuleDict(dict(half.named_children())) for name, half in halves.items()}
        )
        self.proj_out, self.config, self.sinks = stock.proj_out, stock.config, list(sinks)
        self.sampled: int | None = SAMPLED
        """How many places stand for the silence. ``None`` takes them all."""

    def forward(self, mels: Tensor, tokens: Tensor, scored: Tensor) -> Tensor:
        """The logits after the ``scored`` places of the flattened ``tokens (batch, length)``.

        ``mels (batch, bands, frames)`` is the whole window, or its start with at least 8 silent
        frames at the end.
        """
        memory, bias = self._encode(mels)
        decoder, length = self.model.decoder, tokens.shape[1]
        x = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[:length]
        x = F.dropout(x, self.config.dropout, self.training)
        future = x.new_full((1, 1, length, length), -math.inf).triu(1)
        for layer in self._kept(decoder.layers, self.config.decoder_layerdrop):
            x = layer(x, future, encoder_hidden_states=memory, encoder_attention_mask=bias)
            x = x[0] if isinstance(x, tuple) else x
        x = decoder.layer_norm(x.flatten(0, 1).index_select(0, scored))
        # Logits near 20 lose 6% in bf16, and on a CPU casting the vocabulary costs what it saves.
        with torch.autocast("cpu", enabled=False):
            logits: Tensor = self.proj_out(x)
        return logits

    def _encode(self, mels: Tensor) -> tuple[Tensor, Tensor | None]:
        encoder, window = self.model.encoder, self.config.max_source_positions
        stem = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mels)))).mT
        places, weights = self._places(stem.shape[1], window)
        # Over silence the convolutions give one value, but for the window's very edge.
        rows = np.where(places == window - 1, stem.shape[1] - 1, places.clip(max=stem.shape[1] - 2))
        index = send(torch.from_numpy(np.stack([rows, places])), mels.device)
        x = stem.index_select(1, index[0]) + encoder.embed_positions.weight[index[1]]
        x, bias = F.dropout(x, self.config.dropout, self.training), None
        if len(places) < window:
            bias = send(torch.from_numpy(np.log(weights)).to(x.dtype), x.device)
            bias = bias[None, None, None]
        for layer in self._kept(encoder.layers, self.config.encoder_layerdrop):
            x = layer(x, bias)
            x = x[0] if isinstance(x, tuple) else x
        return encoder.layer_norm(x), bias

    def _places(self, heard: int, window: int) -> tuple[Any, Any]:
        """The places that are computed, and how many each stands for."""
        is_kept = np.arange(window) < heard
        is_kept[[*self.sinks, -1]] = True
        kept, rest = np.flatnonzero(is_kept), np.flatnonzero(~is_kept)
        count = self.sampled and self.sampled - (len(kept) + self.sampled) % -16  # a round length
        if not count or len(rest) < 2 * count:
            return np.arange(window), None
        share = len(rest) / count
        drawn = rest[((np.arange(count) + np.random.random(count)) * share).astype(int)]
        return np.concatenate([kept, drawn]), np.repeat([1.0, share], [len(kept), count])

    def _kept(self, layers: nn.ModuleList, layerdrop: float) -> list[nn.Module]:
        return [layer for layer in layers if not self.training or random.random() >= layerdrop]
