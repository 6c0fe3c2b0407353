"""The loop that draws a chunk of samples in each of a batch of folds.

``run_reference`` runs the network's layers as they stand. ``FastLoop`` computes the same with less
work in each step.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.models.wavernn import outputs
from halfstep.models.wavernn.model import AUX_PARTS, WaveRnn
from halfstep.ops.matmul import PackedMatmul
from halfstep.ops.recurrent.gru import gru_step
from halfstep.ops.recurrent.layer import Weights

CHUNK_STEPS = 64
"""The steps whose conditioning is computed at once, and which one CUDA graph holds."""


class Chunk(NamedTuple):
    """What is known of some steps beforehand, each ``(steps, folds, ...)``."""

    mels: Tensor
    aux: Tensor
    uniform: Tensor
    logistic: Tensor


class State(NamedTuple):
    """What goes from step to step."""

    sample: Tensor
    """``(folds, 1)``"""
    hidden1: Tensor
    hidden2: Tensor


class Generated(NamedTuple):
    """A chunk's samples, ``(folds, steps)``, and the state after them."""

    samples: Tensor
    state: State


def initial_state(model: WaveRnn, folds: int) -> State:
    """Give the zeros before the first step."""
    hidden = model.fc3.weight.new_zeros(folds, model.config.rnn)
    return State(sample=hidden.new_zeros(folds, 1), hidden1=hidden, hidden2=hidden.clone())


def run_reference(model: WaveRnn, chunk: Chunk, state: State) -> Generated:
    """Generate a chunk by the reference implementation: all of the layers at every step."""
    rnn1_weights: Any = model.rnn1.all_weights[0]
    rnn2_weights: Any = model.rnn2.all_weights[0]
    sample, hidden1, hidden2 = state
    samples = []
    for mel, features, *noise in zip(*chunk, strict=True):
        embed_aux, rnn2_aux, fc1_aux, fc2_aux = features.chunk(AUX_PARTS, 1)
        x = model.embed(torch.cat([sample, mel, embed_aux], 1))
        hidden1 = torch.gru_cell(x, hidden1, *rnn1_weights)
        x = x + hidden1
        hidden2 = torch.gru_cell(torch.cat([x, rnn2_aux], 1), hidden2, *rnn2_weights)
        x = x + hidden2
        x = model.fc1(torch.cat([x, fc1_aux], 1)).relu()
        x = model.fc2(torch.cat([x, fc2_aux], 1)).relu()
        sample = _draw_sample(model.config.mode, model.fc3(x), *noise)
        samples.append(sample)
    return Generated(torch.cat(samples, 1), State(sample, hidden1, hidden2))


class FastLoop:
    """The loop for which all that follows from the mels is computed outside, a chunk at once.

    A *term* is the conditioning's part of a layer's matmul, with the layer's bias.
    """

    def __init__(self, model: WaveRnn, folds: int) -> None:
        self._mode = model.config.mode
        rnn1 = Weights.of(model.rnn1, "_l0")
        rnn2 = Weights.of(model.rnn2, "_l0")

        # The embedding and the first GRU's input are linear in the sample and its conditioning.
        rnn1_weight, rnn1_bias = model.fold_embedding_into_rnn1()
        embed_weight = torch.cat([model.embed.weight, rnn1_weight])
        embed_bias = torch.cat([model.embed.bias, rnn1_bias])

        # The conditioning is the last inputs of each layer.
        aux = model.config.aux // AUX_PARTS
        rows = folds * CHUNK_STEPS
        self._embed_terms = PackedMatmul(embed_weight[:, 1:], rows, embed_bias)
        self._rnn2_terms = PackedMatmul(rnn2.input_weight[:, -aux:], rows, rnn2.input_bias)
        self._fc1_terms = PackedMatmul(model.fc1.weight[:, -aux:], rows, model.fc1.bias)
        self._fc2_terms = PackedMatmul(model.fc2.weight[:, -aux:], rows, model.fc2.bias)

        self._sample_weight = embed_weight[:, 0].contiguous()
        self._rnn2_input = PackedMatmul(rnn2.input_weight[:, :-aux], folds)
        self._fc1 = PackedMatmul(model.fc1.weight[:, :-aux], folds)
        self._fc2 = PackedMatmul(model.fc2.weight[:, :-aux], folds)
        self._rnn1_hidden = PackedMatmul(rnn1.hidden_weight, folds, rnn1.hidden_bias)
        self._rnn2_hidden = PackedMatmul(rnn2.hidden_weight, folds, rnn2.hidden_bias)
        self._fc3 = PackedMatmul(model.fc3.weight, folds, model.fc3.bias)

    def run(self, chunk: Chunk, state: State) -> Generated:
        """Generate a chunk."""
        embed_aux, rnn2_aux, fc1_aux, fc2_aux = chunk.aux.chunk(AUX_PARTS, 2)
        by_step = zip(
            _for_all_steps(self._embed_terms, torch.cat([chunk.mels, embed_aux], 2)),
            _for_all_steps(self._rnn2_terms, rnn2_aux),
            _for_all_steps(self._fc1_terms, fc1_aux),
            _for_all_steps(self._fc2_terms, fc2_aux),
            chunk.uniform,
            chunk.logistic,
            strict=True,
        )
        sample, hidden1, hidden2 = state
        width = hidden1.shape[1]
        embedding_and_gates = [width, 3 * width]
        samples = []
        for embed_term, rnn2_term, fc1_term, fc2_term, uniform, logistic in by_step:
            x = torch.addcmul(embed_term, sample, self._sample_weight)
            x, rnn1_input = x.split_with_sizes(embedding_and_gates, 1)
            hidden1 = gru_step(rnn1_input, self._rnn1_hidden(hidden1), hidden1)
            x = x + hidden1
            rnn2_input = self._rnn2_input(x).add_(rnn2_term)
            hidden2 = gru_step(rnn2_input, self._rnn2_hidden(hidden2), hidden2)
            x = x.add_(hidden2)
            x = self._fc1(x).add_(fc1_term).relu_()
            x = self._fc2(x).add_(fc2_term).relu_()
            sample = _draw_sample(self._mode, self._fc3(x), uniform, logistic)
            samples.append(sample)
        return Generated(torch.cat(samples, 1), State(sample, hidden1, hidden2))


def _for_all_steps(matmul: PackedMatmul, x: Tensor) -> Tensor:
    steps, folds, _ = x.shape
    return matmul(x.flatten(0, 1)).view(steps, folds, -1)


def _draw_sample(mode: str, predicted: Tensor, uniform: Tensor, logistic: Tensor) -> Tensor:
    if mode == "mol":
        return outputs.draw_mixture(predicted, uniform, logistic)
    return outputs.draw_class(predicted, uniform)
