"""Tacotron 2 (Shen et al., 2018), with the variants that NVIDIA's checkpoints need."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from halfstep.models.tacotron import layouts
from halfstep.models.tacotron.attention import Attention, Memory
from halfstep.models.tacotron.layers import Convolution, Prenet
from halfstep.models.tacotron.synthesizer import DecoderState, NoiseByCell, Synthesizer
from halfstep.ops.dropout import Dropout
from halfstep.ops.lengths import Lengths
from halfstep.ops.recurrent.cells import StateNoise
from halfstep.ops.recurrent.layer import Weights
from halfstep.ops.recurrent.steps import PackedSteps

_KERNEL = 5
_INITIAL_POSTNET_GAIN = 0.1


@dataclass(frozen=True)
class Tacotron2Config:
    """The sizes and the variant of a Tacotron 2. The defaults are the published sizes."""

    encoder: int = 512
    """The width of the embedding, of the encoder's convolutions and of its output."""
    encoder_layers: int = 3
    prenet: int = 256
    attention_rnn: int = 1024
    decoder_rnn: int = 1024
    attention: int = 128
    filters: int = 32
    """The attention's location filters, each with ``taps`` taps."""
    taps: int = 31
    postnet: int = 512
    postnet_layers: int = 5
    r: int = 1
    """The most frames that a decoder step can emit."""
    dropout: float = 0.5
    masked: bool = True
    """Whether padding is left out, or computed as the original code did."""
    unmasked_loss: bool = False
    """Whether the loss includes padding, as in NVIDIA's code before November 2018."""
    decoder_drives_attention: bool = False
    """As in that code too: the attention's LSTM reads the decoder's, which reads the prenet."""


class Tacotron2(Synthesizer):
    """A convolutional and LSTM encoder, two LSTMs around the attention, and a residual postnet."""

    def __init__(self, config: Tacotron2Config, symbols: int, bands: int) -> None:
        super().__init__(bands, most_r=config.r, masked=config.masked)
        self.config = config
        width = config.encoder
        if config.decoder_drives_attention:
            attention_rnn_input = config.decoder_rnn
            decoder_rnn_input = config.prenet
        else:
            attention_rnn_input = config.prenet
            decoder_rnn_input = config.attention_rnn

        self.embedding = nn.Embedding(symbols, width)
        self.convolutions = nn.ModuleList(
            Convolution(width, width, _KERNEL, bias=True) for _ in range(config.encoder_layers)
        )
        self.encoder_rnn = nn.LSTM(width, width // 2, bidirectional=True)

        self.prenet = Prenet([bands, config.prenet, config.prenet], bias=False, always_drops=True)
        self.attention_rnn = nn.LSTMCell(attention_rnn_input + width, config.attention_rnn)
        self.attention = Attention(
            query_width=config.attention_rnn,
            memory_width=width,
            width=config.attention,
            filters=config.filters,
            taps=config.taps,
        )
        self.decoder_rnn = nn.LSTMCell(decoder_rnn_input + width, config.decoder_rnn)
        self.frames = nn.Linear(config.decoder_rnn + width, bands * config.r)
        self.stop = nn.Linear(config.decoder_rnn + width, 1)

        inner_sizes = [config.postnet] * (config.postnet_layers - 1)
        postnet = [
            Convolution(inputs, outputs, _KERNEL, bias=True)
            for inputs, outputs in itertools.pairwise([bands, *inner_sizes, bands])
        ]
        self.postnet = nn.ModuleList(postnet)
        self.dropout = Dropout(config.dropout)
        self.state_dropout = Dropout(0.1)

        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Conv1d | nn.Embedding):
                nn.init.xavier_uniform_(module.weight)
        nn.init.constant_(postnet[-1].norm.weight, _INITIAL_POSTNET_GAIN)

    def encode(self, text: Tensor, lengths: Lengths, speakers: Tensor | None) -> Memory:
        """Encode ``text (batch, symbols)``. This model takes no speakers."""
        steps = layouts.layout_for(lengths, text.shape[1], text.device)
        conv_steps = steps
        if not self.masked:  # the original code's convolutions see the padding, but not its LSTM
            conv_lengths = layouts.as_the_longest(lengths)
            conv_steps = layouts.layout_for(conv_lengths, text.shape[1], text.device)
        x = self.embedding(conv_steps.pack(text))
        for convolution in self.convolutions:
            x = self.dropout(convolution(conv_steps.to_strip(x), conv_steps).relu())
        if not self.masked:
            x = steps.pack(conv_steps.pad(x))
        x = layouts.run_rnn(self.encoder_rnn, x, steps, self.use_reference)
        return self.attention.make_memory(steps.pad(x), lengths)

    def draw_noise(self, total_steps: int) -> NoiseByCell:
        """Draw dropout's masks for both LSTMs."""
        if not self.training or not self.state_dropout.p:
            return {}
        one = self.frames.weight.new_ones(())

        def draw(width: int) -> StateNoise:
            return StateNoise(self.state_dropout.draw_mask(one.expand(total_steps, width)))

        return {
            "attention_rnn": draw(self.config.attention_rnn),
            "decoder_rnn": draw(self.config.decoder_rnn),
        }

    def step(self, x: Tensor, memory: Memory, state: DecoderState, noise: NoiseByCell) -> Tensor:
        """Run one decoder step: ``(batch, prenet)`` to ``(batch, decoder_rnn + encoder)``."""
        attention_input = x
        if self.config.decoder_drives_attention:
            zeros = x.new_zeros(len(x), self.config.decoder_rnn)
            attention_input = state.hidden.get("decoder_rnn", zeros)
        attention_input = torch.cat([attention_input, state.context], 1)
        query = self.run_cell("attention_rnn", attention_input, state, noise)
        context = self.attend(query, memory, state)

        decoder_input = x if self.config.decoder_drives_attention else query
        hidden = self.run_cell("decoder_rnn", torch.cat([decoder_input, context], 1), state, noise)
        return torch.cat([hidden, context], 1)

    def decode(
        self, x: Tensor, memory: Memory, steps: PackedSteps, noise: NoiseByCell
    ) -> tuple[Tensor, Tensor]:
        """Run all decoder steps. Unless it feeds the attention, the second LSTM runs apart."""
        if self.config.decoder_drives_attention:
            return self.decode_step_by_step(x, memory, steps, noise)
        attention_rnn = Weights.of(self.attention_rnn)
        queries, contexts, weights = self.attention.unroll(
            attention_rnn, x, memory, steps, noise.get("attention_rnn"), context_first=False
        )
        x = torch.cat([queries, contexts], 1)
        hidden = layouts.run_lstm(self.decoder_rnn, x, steps, noise.get("decoder_rnn"))
        return torch.cat([hidden, contexts], 1), weights

    def refine(self, mels: Tensor, steps: PackedSteps) -> Tensor:
        """Add the postnet's correction to packed ``(frames, bands)``."""
        x = mels
        for convolution in self.postnet:
            x = convolution(steps.to_strip(x), steps)
            if convolution is not self.postnet[-1]:
                x = x.tanh()
            x = self.dropout(x)
        return mels + x
