"""Tacotron 2."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from halfstep.models.tacotron.attending import attend
from halfstep.models.tacotron.attention import Attention, Memory
from halfstep.models.tacotron.layers import Convolution, Prenet
from halfstep.models.tacotron.synthesizer import State, Synthesizer
from halfstep.ops.dropout import Dropout
from halfstep.ops.recurrent import layer
from halfstep.ops.recurrent.cells import Noise
from halfstep.ops.recurrent.chunked import recur
from halfstep.ops.recurrent.layer import Weights
from halfstep.ops.recurrent.steps import Steps


@dataclass(frozen=True)
class Tacotron2Config:
    """The defaults are the published sizes."""

    encoder: int = 512
    encoder_layers: int = 3
    prenet: int = 256
    attention_rnn: int = 1024
    decoder_rnn: int = 1024
    attention: int = 128
    filters: int = 32
    taps: int = 31
    postnet: int = 512
    postnet_layers: int = 5
    r: int = 1
    dropout: float = 0.5
    masked: bool = True
    unmasked_loss: bool = False
    """As NVIDIA's code before November 2018, like the next."""
    decoder_drives_attention: bool = False


class Tacotron2(Synthesizer):
    def __init__(self, shape: Tacotron2Config, symbols: int, bands: int) -> None:
        super().__init__(bands, shape.r, shape.masked)
        self.shape, width = shape, shape.encoder
        self.embedding = nn.Embedding(symbols, width)
        self.convolutions = nn.ModuleList(
            Convolution(width, width, 5, bias=True) for _ in range(shape.encoder_layers)
        )
        self.encoder_rnn = nn.LSTM(width, width // 2, bidirectional=True)
        self.prenet = Prenet([bands, shape.prenet, shape.prenet], bias=False, always=True)
        inputs = shape.prenet, shape.attention_rnn
        if shape.decoder_drives_attention:
            inputs = shape.decoder_rnn, shape.prenet
        self.attention_rnn = nn.LSTMCell(inputs[0] + width, shape.attention_rnn)
        self.attention = Attention(
            shape.attention_rnn, width, shape.attention, shape.filters, shape.taps
        )
        self.decoder_rnn = nn.LSTMCell(inputs[1] + width, shape.decoder_rnn)
        self.frames = nn.Linear(shape.decoder_rnn + width, bands * shape.r)
        self.stop = nn.Linear(shape.decoder_rnn + width, 1)
        sizes = [bands, *[shape.postnet] * (shape.postnet_layers - 1), bands]
        pairs = itertools.pairwise(sizes)
        self.postnet = nn.ModuleList(Convolution(a, b, 5, bias=True) for a, b in pairs)
        self.dropout, self.state_dropout = Dropout(shape.dropout), Dropout(0.1)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Conv1d | nn.Embedding):
                nn.init.xavier_uniform_(module.weight)
        nn.init.constant_(
            self.postnet.get_parameter(f"{shape.postnet_layers - 1}.norm.weight"), 0.1
        )

    def encode(self, text: Tensor, lengths: list[int], speakers: Tensor | None) -> Memory:
        real = Steps(lengths, text.device)
        seen = real if self.masked else Steps([real.time] * real.batch, text.device)
        x = self.embedding(seen.pack(text))
        for convolution in self.convolutions:
            x = self.dropout(convolution(seen.to_strip(x), seen).relu())
        x = layer.run(
            self.encoder_rnn, x if self.masked else real.pack(seen.pad(x)), real, self.plain
        )
        return self.attention.remember(real.pad(x), lengths)

    def noises(self, frames: int) -> dict[str, Noise]:
        if not (self.training and self.state_dropout.p):
            return {}
        sizes = {"attention_rnn": self.shape.attention_rnn, "decoder_rnn": self.shape.decoder_rnn}
        ones = self.frames.weight.new_ones(())
        return {k: Noise(self.state_dropout.mask(ones.expand(frames, n))) for k, n in sizes.items()}

    def step(self, x: Tensor, memory: Memory, state: State, noise: dict[str, Noise]) -> Tensor:
        is_old, first = self.shape.decoder_drives_attention, x
        if is_old:
            first = state.get("decoder_rnn", x.new_zeros(len(x), self.shape.decoder_rnn))
        last = self.context(memory, state)
        query = self.advance("attention_rnn", torch.cat([first, last], 1), state, noise)
        context = self.context(memory, state, query)
        both = torch.cat([x if is_old else query, context], 1)
        return torch.cat([self.advance("decoder_rnn", both, state, noise), context], 1)

    def decode(
        self, x: Tensor, memory: Memory, steps: Steps, noise: dict[str, Noise]
    ) -> tuple[Tensor, Tensor]:
        """The attention never hears of the second LSTM, which so runs as a layer of its own."""
        if self.shape.decoder_drives_attention:
            return self._decode_plainly(x, memory, steps, noise)
        first, second = Weights.of(self.attention_rnn), Weights.of(self.decoder_rnn)
        queries, contexts, weights = attend(
            self.attention, first, x, memory, steps, noise.get("attention_rnn"), context_first=False
        )
        projected = second.project(torch.cat([queries, contexts], 1))
        hidden = recur(second, projected, steps, noise.get("decoder_rnn"))
        return torch.cat([hidden, contexts], 1), weights

    def refine(self, rough: Tensor, steps: Steps) -> Tensor:
        x = rough
        for convolution in self.postnet:
            x = convolution(steps.to_strip(x), steps)
            x = self.dropout(x if convolution is self.postnet[-1] else x.tanh())
        return rough + x
