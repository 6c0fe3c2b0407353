"""Generating a waveform a sample at a time, as a batch of overlapping stretches called *folds*.

``_run_reference`` runs the network's layers as they stand. ``_FastLoop`` computes the same with
less work in each step. ``_Graphs`` replays that as a CUDA graph, if it agrees and is faster.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.models.wavernn import outputs
from halfstep.models.wavernn.model import AUX_PARTS, MARGIN, WaveRnn
from halfstep.ops.matmul import PackedMatmul
from halfstep.ops.recurrent.gru import gru_step
from halfstep.ops.recurrent.layer import Weights
from halfstep.runtime.checked import CheckedFastPath
from halfstep.runtime.cuda.capture import Recorder, kernel_settings
from halfstep.runtime.cuda.shapes import bucketed_size
from halfstep.runtime.cuda.transfer import send
from halfstep.runtime.fast_paths import FastPath

_CHUNK_STEPS = 64
"""The steps whose conditioning is computed at once, and which one CUDA graph holds."""

_MOST_FOLDS_ON_CPU = 64
_MOST_FOLDS_ON_GPU = 2048

_MOST_DIFFERING_SHARE = 0.05
"""Of the samples, between graphs and the loop. Rounding may tip a draw, and a fold then drifts."""

_FOLD_MULTIPLE = 8
"""A graph's folds are rounded up, so that utterances of many lengths share it."""

_graphs: "WeakKeyDictionary[WaveRnn, _Graphs]" = WeakKeyDictionary()

Track = Callable[[Iterable[Any], int], Iterable[Any]]
"""Wraps an iterable of known length, to show progress."""


@torch.inference_mode()
def generate(
    model: WaveRnn,
    mels: Tensor,
    target: int,
    overlap: int,
    generator: torch.Generator,
    track: Track = lambda items, _: items,
) -> Tensor:
    """Turn ``mels (frames, bands)`` into ``(frames * hop,)`` samples, no longer companded.

    Each fold has ``target`` samples of its own, and shares ``overlap`` on each side. The noise
    comes from ``generator``, a CPU's, so a seed means the same on every device.
    """
    config = model.config
    length = len(mels) * config.hop
    fold_length = min(target + 2 * overlap, length)
    conditioning = _SampleConditioning(model, mels)
    starts = torch.tensor(fold_starts(length, target, overlap), device=mels.device)
    most_folds = _MOST_FOLDS_ON_CPU if mels.is_cpu else _MOST_FOLDS_ON_GPU
    batches = starts.tensor_split(math.ceil(len(starts) / most_folds))

    def generate_chunks() -> Iterator[Tensor]:
        for batch_starts in batches:
            run = _chunk_function(model, folds=len(batch_starts))
            state = _initial_state(model, folds=len(batch_starts))
            for offsets in torch.arange(fold_length, device=mels.device).split(_CHUNK_STEPS):
                positions = (offsets[:, None] + batch_starts).clamp(max=length - 1)
                noise = _draw_noise(positions.shape, generator, like=mels)
                samples, state = run(_Chunk(*conditioning.at(positions), *noise), state)
                yield samples

    chunks_per_fold = math.ceil(fold_length / _CHUNK_STEPS)
    chunks = list(track(generate_chunks(), chunks_per_fold * len(batches)))
    first_chunks = range(0, len(chunks), chunks_per_fold)
    folds = torch.cat([torch.cat(chunks[at : at + chunks_per_fold], 1) for at in first_chunks])
    if config.is_companded:
        folds = outputs.expand_mu_law(folds, config.bits)
    samples = unfold(folds, overlap) if len(folds) > 1 else folds[0]
    return samples[:length]


def fold_starts(length: int, target: int, overlap: int) -> range:
    """Find the first sample of each fold, which has ``target + 2 * overlap`` of them."""
    return range(0, max(length - overlap, 1), target + overlap)


def unfold(folds: Tensor, overlap: int) -> Tensor:
    """Join ``(folds, samples)`` into one waveform, by cross-fading at equal power.

    The first half of a fold's overlap only warms it up, and is silenced.
    """
    count, fold_length = folds.shape
    warm_up = overlap // 2
    fade_in = torch.linspace(0, 1, overlap - warm_up).to(folds).sqrt()
    gains = folds.new_ones(count, fold_length)
    gains[1:, :warm_up] = 0
    gains[1:, warm_up:overlap] = fade_in
    gains[:-1, fold_length - len(fade_in) :] = fade_in.flip(0)

    stride = fold_length - overlap
    samples = folds.new_zeros(count * stride + overlap)
    for index, fold in enumerate(folds * gains):
        start = index * stride
        samples[start : start + fold_length] += fold
    return samples


class _SampleConditioning:
    """An utterance's conditioning, which is upsampled only for the samples that are asked for."""

    def __init__(self, model: WaveRnn, mels: Tensor) -> None:
        self._hop = model.config.hop
        self._windows, self._aux = model.conditioning(F.pad(mels, (0, 0, MARGIN, MARGIN))[None])
        self._basis = model.conditioning.upsampling_basis()

    def at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Give the mels and the auxiliary features of the samples at ``(steps, folds)``."""
        frames = positions // self._hop
        windows = self._windows[frames, 0]  # (steps, folds, bands, 5)
        mix = self._basis[positions % self._hop][:, :, None]
        return (windows * mix).sum(3), self._aux[frames, 0]


def _draw_noise(
    shape: torch.Size, generator: torch.Generator, like: Tensor
) -> tuple[Tensor, Tensor]:
    """Draw uniform and logistic noise, each ``(*shape, 1)``."""
    noise = send(torch.rand(2, *shape, 1, generator=generator), like.device).to(like)
    return noise[0], noise[1].logit(1e-5)


def _draw_sample(mode: str, predicted: Tensor, uniform: Tensor, logistic: Tensor) -> Tensor:
    if mode == "mol":
        return outputs.draw_mixture(predicted, uniform, logistic)
    return outputs.draw_class(predicted, uniform)


class _Chunk(NamedTuple):
    """What is known of some steps beforehand, each ``(steps, folds, ...)``."""

    mels: Tensor
    aux: Tensor
    uniform: Tensor
    logistic: Tensor


class _State(NamedTuple):
    """What goes from step to step."""

    sample: Tensor
    """``(folds, 1)``"""
    hidden1: Tensor
    hidden2: Tensor


class _Generated(NamedTuple):
    """A chunk's samples, ``(folds, steps)``, and the state after them."""

    samples: Tensor
    state: _State


def _initial_state(model: WaveRnn, folds: int) -> _State:
    hidden = model.fc3.weight.new_zeros(folds, model.config.rnn)
    return _State(sample=hidden.new_zeros(folds, 1), hidden1=hidden, hidden2=hidden.clone())


def _chunk_function(model: WaveRnn, folds: int) -> Callable[[_Chunk, _State], _Generated]:
    """Choose what generates the chunks of this many folds."""
    if model.use_reference:
        return partial(_run_reference, model)
    loop = _FastLoop(model, folds)
    graphs = _graphs.setdefault(model, _Graphs())

    def run(chunk: _Chunk, state: _State) -> _Generated:
        eagerly = partial(loop.run, chunk, state)
        by_graph = partial(graphs.run, model, chunk, state)
        return graphs.check.run(eagerly, by_graph, _differing_share, chunk.mels.device)

    return run


def _run_reference(model: WaveRnn, chunk: _Chunk, state: _State) -> _Generated:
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
    return _Generated(torch.cat(samples, 1), _State(sample, hidden1, hidden2))


class _FastLoop:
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
        rows = folds * _CHUNK_STEPS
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

    def run(self, chunk: _Chunk, state: _State) -> _Generated:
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
        return _Generated(torch.cat(samples, 1), _State(sample, hidden1, hidden2))


def _for_all_steps(matmul: PackedMatmul, x: Tensor) -> Tensor:
    steps, folds, _ = x.shape
    return matmul(x.flatten(0, 1)).view(steps, folds, -1)


class _Graph:
    """``_FastLoop`` for a whole chunk of ``folds`` folds, recorded on buffers of its own.

    The loop's weights are derived inside the graph, so it follows a model that is being trained.
    """

    def __init__(self, recorder: Recorder, model: WaveRnn, folds: int, like: _Chunk) -> None:
        self._chunk = _Chunk(*(x.new_zeros(_CHUNK_STEPS, folds, x.shape[2]) for x in like))
        self._state = _initial_state(model, folds)
        self._samples = like.mels.new_zeros(folds, _CHUNK_STEPS)

        def work() -> None:
            samples, state = _FastLoop(model, folds).run(self._chunk, self._state)
            for buffer, result in zip(
                (self._samples, *self._state), (samples, *state), strict=True
            ):
                buffer.copy_(result)

        self._replay = recorder.record(work)

    def run(self, chunk: _Chunk, state: _State) -> _Generated:
        """Generate a chunk. After a short one, which ends its folds, the state is of no use."""
        steps, folds, _ = chunk.mels.shape
        for buffer, x in zip(self._chunk, chunk, strict=True):
            buffer[:steps, :folds] = x
        for buffer, x in zip(self._state, state, strict=True):
            buffer[:folds] = x
        self._replay()
        next_state = _State(*(buffer[:folds].clone() for buffer in self._state))
        return _Generated(self._samples[:folds, :steps].clone(), next_state)


class _Graphs:
    """A model's graphs, by their number of folds, and whether they have passed their check."""

    def __init__(self) -> None:
        self.check = CheckedFastPath(FastPath("CUDA graphs"), _MOST_DIFFERING_SHARE)
        self._by_folds: dict[int, _Graph] = {}
        self._recorded_for: Hashable = None

    def run(self, model: WaveRnn, chunk: _Chunk, state: _State) -> _Generated:
        """Generate a chunk by a graph, which is recorded if there is none yet."""
        addresses = tuple(parameter.data_ptr() for parameter in model.parameters())
        conditions = (addresses, chunk.mels.dtype, kernel_settings())
        if conditions != self._recorded_for:
            self._by_folds.clear()
            self._recorder = Recorder(chunk.mels.device)
            self._recorded_for = conditions
        folds = bucketed_size(len(state.sample), _FOLD_MULTIPLE)
        if folds not in self._by_folds:
            # A capture makes tensors for the random generator, which a training step may write to.
            with torch.inference_mode(False), torch.no_grad():
                self._by_folds[folds] = _Graph(self._recorder, model, folds, like=chunk)
        return self._by_folds[folds].run(chunk, state)


def _differing_share(actual: _Generated, expected: _Generated) -> float:
    is_close = torch.isclose(actual.samples, expected.samples, atol=1e-3)
    return 1 - is_close.float().mean().item()
