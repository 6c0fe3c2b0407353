"""Whisper's forward pass for training, from log-mels and tokens to logits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.whisper.layers import DecoderLayer, EncoderLayer
from halfstep.models.whisper.silence import MEL_FRAMES_PER_POSITION, Sampler, Selection
from halfstep.ops import layerdrop
from halfstep.ops.layerdrop import KeptLayers
from halfstep.ops.norm import layer_norm
from halfstep.runtime.autocast import to_autocast_dtype
from halfstep.runtime.cuda.shapes import round_up
from halfstep.runtime.patching import is_intercepted

_SILENCE_SAMPLES = 96

_ALIGNED_ON = {"cuda", "meta"}
"""The device types that add classes, since tensor cores are slow on a vocabulary of 51,865."""
_CLASS_MULTIPLE = 64
_IMPOSSIBLE_LOGIT = -1e4


@dataclass(frozen=True, kw_only=True)
class Draws:
    """What is random in a pass, but for dropout."""

    positions: Tensor
    """``(positions,)`` of the window, which the encoder computes."""
    stem_rows: Tensor
    """``(positions,)``: the frame of the convolutions' output that each of them starts from."""
    key_bias: Tensor | None
    """``(positions,)``, added to their scores. ``None`` if they are the whole window."""
    encoder_layers: KeptLayers
    decoder_layers: KeptLayers

    def key_bias_like(self, x: Tensor) -> Tensor | None:
        """Give ``key_bias`` in the dtype of the residual stream."""
        return None if self.key_bias is None else self.key_bias.to(x.dtype)


class Whisper(nn.Module):
    """The forward pass for training, on the parts of a transformers model.

    It shares them under their own names, so the state dicts are the same.
    """

    def __init__(self, hf_model: Any, sinks: Sequence[int]) -> None:
        super().__init__()
        encoder = _with_own_layers(hf_model.model.encoder, EncoderLayer)
        decoder = _with_own_layers(hf_model.model.decoder, DecoderLayer)
        self.model: Any = nn.ModuleDict({"encoder": encoder, "decoder": decoder})
        self.proj_out = hf_model.proj_out
        self.config = hf_model.config
        self.input_dropout: float = hf_model.config.dropout
        self.sinks = list(sinks)
        self.silence_samples: int | None = _SILENCE_SAMPLES
        """How many positions represent the silence. ``None`` takes them all."""

    @property
    def window_frames(self) -> int:
        """The frames of log-mels in the whole window."""
        return int(MEL_FRAMES_PER_POSITION * self.config.max_source_positions)

    def draw(self, frames: int) -> Draws:
        """Make the draws for log-mels of this many frames, on the host."""
        selection = self._sampler.draw(frames // MEL_FRAMES_PER_POSITION)
        return self._draws_of(selection, frames)

    def fixed_draws(self, frames: int, padded_frames: int) -> tuple[Draws, list[nn.Module]]:
        """Make the same draws in shapes that follow from ``padded_frames``; list what they drop."""
        selection = self._sampler.draw(frames // MEL_FRAMES_PER_POSITION)
        length = self._sampler.most_positions(padded_frames // MEL_FRAMES_PER_POSITION)
        draws = self._draws_of(selection.padded(length), padded_frames)

        encoder = self.model.encoder
        unused = layerdrop.dropped(self.model.decoder.layers, draws.decoder_layers)
        if any(draws.decoder_layers):
            unused += layerdrop.dropped(encoder.layers, draws.encoder_layers)
        else:
            unused.append(encoder)
        config = self.config
        draws = replace(
            draws,
            encoder_layers=layerdrop.as_graph_input(draws.encoder_layers, config.encoder_layerdrop),
            decoder_layers=layerdrop.as_graph_input(draws.decoder_layers, config.decoder_layerdrop),
        )
        return draws, unused

    def forward(
        self, mels: Tensor, tokens: Tensor, scored: Tensor, draws: Draws, with_memory: bool = False
    ) -> Any:
        """Compute the logits after some of the ``tokens (batch, length)``: ``(scored, classes)``.

        ``scored`` holds indices into the flattened tokens. ``mels (batch, bands, frames)`` is the
        whole window, or its start with at least 8 silent frames at the end. ``with_memory`` gives
        the logits and the encoder's output.
        """
        memory = self.encode(mels, draws)
        logits = self.decode(memory, tokens, scored, draws)
        return (logits, memory) if with_memory else logits

    def encode(self, mels: Tensor, draws: Draws) -> Tensor:
        """Run the encoder on the drawn positions: ``(batch, positions, width)``."""
        encoder = self.model.encoder
        stem = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mels)))).mT
        x = stem.index_select(1, draws.stem_rows) + encoder.embed_positions.weight[draws.positions]
        x = F.dropout(x, self.input_dropout, self.training)
        x = layerdrop.run_layers(encoder.layers, draws.encoder_layers, x, draws.key_bias_like(x))
        return layer_norm(encoder.layer_norm, x, reader=self.model.decoder.layers)

    def decode(self, memory: Tensor, tokens: Tensor, scored: Tensor, draws: Draws) -> Tensor:
        """Give the logits as ``forward`` does, from what ``encode`` gave for the same draws."""
        decoder = self.model.decoder
        x = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[: tokens.shape[1]]
        x = F.dropout(x, self.input_dropout, self.training)
        key_bias = draws.key_bias_like(x)
        x = layerdrop.run_layers(decoder.layers, draws.decoder_layers, x, memory, key_bias)
        return self._logits(decoder.layer_norm(x.flatten(0, 1).index_select(0, scored)))

    def _logits(self, x: Tensor) -> Tensor:
        """Map ``(scored, width)`` to the classes. On a GPU some impossible ones follow them."""
        if x.device.type in _ALIGNED_ON and not is_intercepted(self.proj_out):
            [weight] = to_autocast_dtype(self.proj_out.weight)
            added = round_up(len(weight), _CLASS_MULTIPLE) - len(weight)
            bias = F.pad(weight.new_zeros(len(weight)), (0, added), value=_IMPOSSIBLE_LOGIT)
            return F.linear(x, torch.cat([weight, weight.new_zeros(added, x.shape[1])]), bias)
        # Logits near 20 lose 6% in bf16, and on a CPU casting the vocabulary costs what it saves.
        with torch.autocast("cpu", enabled=False):
            logits: Tensor = self.proj_out(x)
        return logits

    @property
    def _sampler(self) -> Sampler:
        return Sampler(self.config.max_source_positions, self.sinks, self.silence_samples)

    def _draws_of(self, selection: Selection, frames: int) -> Draws:
        # Over silence the convolutions give one value, but for the window's very edge.
        edge_row = frames // MEL_FRAMES_PER_POSITION - 1
        silent_row = edge_row - 1
        positions, log_weights = selection
        is_edge = positions == self.config.max_source_positions - 1
        stem_rows = np.where(is_edge, edge_row, positions.clip(max=silent_row))
        key_bias = None
        if log_weights is not None:
            key_bias = torch.from_numpy(log_weights.astype(np.float32))
        return Draws(
            positions=torch.from_numpy(positions),
            stem_rows=torch.from_numpy(stem_rows),
            key_bias=key_bias,
            encoder_layers=self._draw_layers(self.model.encoder, self.config.encoder_layerdrop),
            decoder_layers=self._draw_layers(self.model.decoder, self.config.decoder_layerdrop),
        )

    def _draw_layers(self, stack: Any, probability: float) -> tuple[bool, ...]:
        return layerdrop.draw(len(stack.layers), probability if self.training else 0)


def _with_own_layers(stack: Any, layer_class: type[nn.Module]) -> nn.ModuleDict:
    """Give the children of transformers' encoder or decoder, with its layers replaced."""
    children = dict(stack.named_children())
    children["layers"] = nn.ModuleList(layer_class(layer) for layer in stack.layers)
    return nn.ModuleDict(children)
