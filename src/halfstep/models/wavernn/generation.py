"""Generating a waveform a sample at a time, as a batch of overlapping stretches called *folds*.

``_ReferenceLoop`` runs the network's layers as they stand. ``_FastLoop`` computes the same with
less work in each step, and as CUDA graphs where those agree and are faster.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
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
from halfstep.runtime.cuda.graphs import GRAPHS, Tensors, round_up_to_chunks, scan
from halfstep.runtime.cuda.transfer import send

_CHUNK_STEPS = 64
"""The steps whose conditioning is computed at once."""

_MOST_FOLDS_ON_CPU = 64
_MOST_FOLDS_ON_GPU = 2048

_MOST_DIFFERING_SHARE = 0.05
"""Of the samples, between graphs and the loop. Rounding may tip a draw, and a fold then drifts."""

_checks: WeakKeyDictionary[WaveRnn, CheckedFastPath] = WeakKeyDictionary()
"""Whether CUDA graphs have passed their check, for each model."""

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
    loop_class = _ReferenceLoop if model.use_reference else _FastLoop

    def generate_chunks() -> Iterator[Tensor]:
        for batch_starts in batches:
            loop = loop_class(model, folds=len(batch_starts))
            for offsets in torch.arange(fold_length, device=mels.device).split(_CHUNK_STEPS):
                positions = (offsets[:, None] + batch_starts).clamp(max=length - 1)
                uniform, logistic = _draw_noise(positions.shape, generator, like=mels)
                yield loop.run(*conditioning.at(positions), uniform, logistic)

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


class _State(NamedTuple):
    """What goes from step to step."""

    sample: Tensor
    """``(folds, 1)``"""
    hidden1: Tensor
    hidden2: Tensor


def _initial_state(model: WaveRnn, folds: int) -> _State:
    hidden = model.fc3.weight.new_zeros(folds, model.config.rnn)
    return _State(sample=hidden.new_zeros(folds, 1), hidden1=hidden, hidden2=hidden)


class _ReferenceLoop:
    """The reference implementation: all of the network's layers at every step."""

    def __init__(self, model: WaveRnn, folds: int) -> None:
        self._model = model
        self._state = _initial_state(model, folds)

    def run(self, mels: Tensor, aux: Tensor, uniform: Tensor, logistic: Tensor) -> Tensor:
        """Generate a chunk: from ``(steps, folds, ...)`` to samples ``(folds, steps)``."""
        model = self._model
        rnn1_weights: Any = model.rnn1.all_weights[0]
        rnn2_weights: Any = model.rnn2.all_weights[0]
        sample, hidden1, hidden2 = self._state
        samples = []
        for mel, features, *noise in zip(mels, aux, uniform, logistic, strict=True):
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
        self._state = _State(sample, hidden1, hidden2)
        return torch.cat(samples, 1)


class _StepInputs(NamedTuple):
    """All that is known of a chunk's steps beforehand, each ``(steps, folds, ...)``.

    A *term* is the conditioning's part of a layer's matmul, with the layer's bias.
    """

    embed_terms: Tensor
    """For the embedding and the first GRU's input, side by side."""
    rnn2_terms: Tensor
    fc1_terms: Tensor
    fc2_terms: Tensor
    uniform: Tensor
    logistic: Tensor


class _StepMatmuls(NamedTuple):
    """The matmuls that depend on the step before."""

    rnn2_input: PackedMatmul
    fc1: PackedMatmul
    fc2: PackedMatmul
    rnn1_hidden: PackedMatmul
    rnn2_hidden: PackedMatmul
    fc3: PackedMatmul


def _pack_matmuls(parameters: Mapping[str, Tensor], folds: int) -> _StepMatmuls:
    """Make each matmul from ``NAME_weight`` and, if there is one, ``NAME_bias``."""
    matmuls = [
        PackedMatmul(parameters[f"{name}_weight"], folds, parameters.get(f"{name}_bias"))
        for name in _StepMatmuls._fields
    ]
    return _StepMatmuls(*matmuls)


class _FastLoop:
    """The loop for which all that follows from the mels is computed outside, a chunk at once."""

    def __init__(self, model: WaveRnn, folds: int) -> None:
        self._mode = model.config.mode
        self._state = _initial_state(model, folds)
        self._check = _checks.setdefault(model, CheckedFastPath(GRAPHS, _MOST_DIFFERING_SHARE))
        rnn1 = Weights.of(model.rnn1, "_l0")
        rnn2 = Weights.of(model.rnn2, "_l0")
        assert rnn1.hidden_bias is not None and rnn2.hidden_bias is not None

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
        self._parameters = {
            "rnn2_input_weight": rnn2.input_weight[:, :-aux],
            "fc1_weight": model.fc1.weight[:, :-aux],
            "fc2_weight": model.fc2.weight[:, :-aux],
            "rnn1_hidden_weight": rnn1.hidden_weight,
            "rnn1_hidden_bias": rnn1.hidden_bias,
            "rnn2_hidden_weight": rnn2.hidden_weight,
            "rnn2_hidden_bias": rnn2.hidden_bias,
            "fc3_weight": model.fc3.weight,
            "fc3_bias": model.fc3.bias,
        }
        self._matmuls = _pack_matmuls(self._parameters, folds)

    def run(self, mels: Tensor, aux: Tensor, uniform: Tensor, logistic: Tensor) -> Tensor:
        """Generate a chunk: from ``(steps, folds, ...)`` to samples ``(folds, steps)``."""
        embed_aux, rnn2_aux, fc1_aux, fc2_aux = aux.chunk(AUX_PARTS, 2)
        inputs = _StepInputs(
            embed_terms=_for_all_steps(self._embed_terms, torch.cat([mels, embed_aux], 2)),
            rnn2_terms=_for_all_steps(self._rnn2_terms, rnn2_aux),
            fc1_terms=_for_all_steps(self._fc1_terms, fc1_aux),
            fc2_terms=_for_all_steps(self._fc2_terms, fc2_aux),
            uniform=uniform,
            logistic=logistic,
        )
        results = self._check.run(
            lambda: self._run_eagerly(inputs),
            lambda: self._run_graphed(inputs),
            _differing_share,
            mels.device,
        )
        self._state = _State(results["sample"], results["hidden1"], results["hidden2"])
        return results["samples"][..., 0].T

    def _run_eagerly(self, inputs: _StepInputs) -> Tensors:
        return _generate_steps(self._mode, self._sample_weight, self._matmuls, self._state, inputs)

    def _run_graphed(self, inputs: _StepInputs) -> Tensors:
        steps = len(inputs.uniform)
        sequences = inputs._asdict()
        if (
            round_up_to_chunks(steps) > steps
        ):  # only a fold's end is short, so its state no longer matters
            more_steps = (0, 0, 0, 0, 0, round_up_to_chunks(steps) - steps)
            sequences = {name: F.pad(x, more_steps) for name, x in sequences.items()}
        fixed = {"mode": self._mode, "sample_weight": self._sample_weight, **self._parameters}
        results = scan(_graph_body, fixed, self._state._asdict(), sequences)
        results["samples"] = results["samples"][:steps]
        return results


def _for_all_steps(matmul: PackedMatmul, x: Tensor) -> Tensor:
    steps, folds, _ = x.shape
    return matmul(x.flatten(0, 1)).view(steps, folds, -1)


def _graph_body(mode: str, sample_weight: Tensor, **tensors: Tensor) -> Tensors:
    """Call ``_generate_steps`` with the tensors that ``scan`` passes by name."""
    state = _State(*(tensors[name] for name in _State._fields))
    inputs = _StepInputs(*(tensors[name] for name in _StepInputs._fields))
    matmuls = _pack_matmuls(tensors, folds=len(state.sample))
    return _generate_steps(mode, sample_weight, matmuls, state, inputs)


def _generate_steps(
    mode: str, sample_weight: Tensor, matmuls: _StepMatmuls, state: _State, inputs: _StepInputs
) -> Tensors:
    """Generate ``samples (steps, folds, 1)``, and return them with the state after the last."""
    sample, hidden1, hidden2 = state
    width = hidden1.shape[1]
    embedding_and_gates = [width, 3 * width]
    samples = []
    for embed_term, rnn2_term, fc1_term, fc2_term, uniform, logistic in zip(*inputs, strict=True):
        x = torch.addcmul(embed_term, sample, sample_weight)
        x, rnn1_input = x.split_with_sizes(embedding_and_gates, 1)
        hidden1 = gru_step(rnn1_input, matmuls.rnn1_hidden(hidden1), hidden1)
        x = x + hidden1
        rnn2_input = matmuls.rnn2_input(x).add_(rnn2_term)
        hidden2 = gru_step(rnn2_input, matmuls.rnn2_hidden(hidden2), hidden2)
        x = x.add_(hidden2)
        x = matmuls.fc1(x).add_(fc1_term).relu_()
        x = matmuls.fc2(x).add_(fc2_term).relu_()
        sample = _draw_sample(mode, matmuls.fc3(x), uniform, logistic)
        samples.append(sample)
    return {"samples": torch.stack(samples), **_State(sample, hidden1, hidden2)._asdict()}


def _differing_share(actual: Tensors, expected: Tensors) -> float:
    is_close = torch.isclose(actual["samples"], expected["samples"], atol=1e-3)
    return 1 - is_close.float().mean().item()
