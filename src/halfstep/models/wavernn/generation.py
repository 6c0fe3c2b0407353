"""Generating a waveform as a batch of overlapping folds, a sample at a time."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.models.wavernn import outputs
from halfstep.models.wavernn.model import MARGIN, WaveRnn
from halfstep.ops.matmul import PackedMatmul
from halfstep.ops.recurrent.cells import gru_step
from halfstep.ops.recurrent.layer import Weights
from halfstep.runtime.checked import Checked
from halfstep.runtime.cuda.graphs import GRAPHS, Tensors, in_chunks, scan
from halfstep.runtime.cuda.transfer import send

CHUNK = 64
"""The steps whose conditioning is computed at once."""

_MOST_FOLDS = {"cpu": 64}

_PRODUCTS = ("into_gru", "fc1", "fc2", "recur1", "recur2", "last")
_SEQUENCES = ("start", "at_gru", "at_fc1", "at_fc2", "uniform", "logistic")

_DIFFERING_SHARE = 0.05
"""Of the samples, between graphs and the loop. Rounding may tip a draw, and a fold then drifts."""
_checks = WeakKeyDictionary[WaveRnn, Checked]()

Track = Callable[[Iterable[Any], int], Iterable[Any]]


def fold_starts(length: int, target: int, overlap: int) -> range:
    """Each fold has ``target + 2 * overlap`` samples, and shares ``overlap`` on each side."""
    return range(0, max(length - overlap, 1), target + overlap)


def unfold(folds: Tensor, overlap: int) -> Tensor:
    """Join ``(folds, samples)`` with equal power. A fold's first samples only warm it up."""
    silent, (count, size) = overlap // 2, folds.shape
    rise = torch.linspace(0, 1, overlap - silent).to(folds).sqrt()
    weights = folds.new_ones(count, size)
    weights[1:, :silent], weights[1:, silent:overlap] = 0, rise
    weights[:-1, size - len(rise) :] = rise.flip(0)
    whole = folds.new_zeros(count * (size - overlap) + overlap)
    for number, fold in enumerate(folds * weights):
        whole[number * (size - overlap) :][:size] += fold
    return whole


@torch.inference_mode()
def generate(
    model: WaveRnn,
    mels: Tensor,
    target: int,
    overlap: int,
    generator: torch.Generator,
    track: Track = lambda items, _: items,
) -> Tensor:
    """``(frames, bands)`` to ``(frames * hop,)`` samples, no longer companded.

    The noise comes from ``generator``, a CPU's, so a seed means the same on every device.
    """
    shape, length = model.shape, len(mels) * model.shape.hop
    windows, aux = model.conditioning(F.pad(mels, (0, 0, MARGIN, MARGIN))[None])
    starts = torch.tensor(fold_starts(length, target, overlap), device=mels.device)
    size, basis = min(target + 2 * overlap, length), model.conditioning.basis()
    groups = starts.tensor_split(-(-len(starts) // _MOST_FOLDS.get(mels.device.type, 2048)))

    def chunks() -> Iterator[Tensor]:
        for group in groups:
            loop = (_PlainLoop if model.plain else _Loop)(model, len(group))
            for at in torch.arange(size, device=mels.device).split(CHUNK):
                places = (at[:, None] + group).clamp(max=length - 1)
                frames = places // shape.hop
                upsampled = (windows[frames, 0] * basis[places % shape.hop][:, :, None]).sum(3)
                noise = send(torch.rand(2, *places.shape, 1, generator=generator), mels.device)
                uniform, other = noise.to(mels)
                yield loop.run(upsampled, aux[frames, 0], uniform, other.logit(1e-5))

    count = -(-size // CHUNK)
    parts = list(track(chunks(), count * len(groups)))
    folds = torch.cat([torch.cat(parts[at : at + count], 1) for at in range(0, len(parts), count)])
    folds = outputs.expanded(folds, shape.bits) if shape.is_companded else folds
    return (unfold(folds, overlap) if len(folds) > 1 else folds[0])[:length]


def _draw(mode: str, x: Tensor, uniform: Tensor, logistic: Tensor) -> Tensor:
    if mode == "mol":
        return outputs.draw_mixture(x, uniform, logistic)
    return outputs.draw_class(x, uniform)


class _PlainLoop:
    """The network's layers as they stand: the twin that tests compare with."""

    def __init__(self, model: WaveRnn, folds: int) -> None:
        zeros = model.fc3.weight.new_zeros
        self.model, hidden = model, zeros(folds, model.shape.rnn)
        self.state = {"sample": zeros(folds, 1), "first": hidden, "second": hidden}

    def run(self, mels: Tensor, aux: Tensor, uniform: Tensor, logistic: Tensor) -> Tensor:
        """From ``(steps, folds, ...)`` to ``(folds, steps)``."""
        model, (sample, first, second), samples = self.model, self.state.values(), []
        for mel, features, *noise in zip(mels, aux, uniform, logistic, strict=True):
            a1, a2, a3, a4 = features.chunk(4, 1)
            x = model.embed(torch.cat([sample, mel, a1], 1))
            first = torch.gru_cell(x, first, *model.rnn1._flat_weights)  # type: ignore[arg-type]
            x = x + first
            second = torch.gru_cell(torch.cat([x, a2], 1), second, *model.rnn2._flat_weights)  # type: ignore[arg-type]
            x = model.fc1(torch.cat([x + second, a3], 1)).relu()
            x = model.fc3(model.fc2(torch.cat([x, a4], 1)).relu())
            samples.append(sample := _draw(model.shape.mode, x, *noise))
        self.state = {"sample": sample, "first": first, "second": second}
        return torch.cat(samples, 1)


class _Loop(_PlainLoop):
    """All that follows from the mels is computed for a chunk at once, outside the loop."""

    def __init__(self, model: WaveRnn, folds: int) -> None:
        super().__init__(model, folds)
        one, two = Weights.of(model.rnn1, "_l0"), Weights.of(model.rnn2, "_l0")
        weight, bias = model.through_embedding()
        weight, bias = torch.cat([model.embed.weight, weight]), torch.cat([model.embed.bias, bias])
        layers = (
            (two.input, two.input_bias),
            *((fc.weight, fc.bias) for fc in (model.fc1, model.fc2)),
        )
        aux = model.shape.aux // 4
        given = [(weight[:, 1:], bias), *((w[:, -aux:], b) for w, b in layers)]
        self.given = [PackedMatmul(w, folds * CHUNK, b) for w, b in given]
        inner = [*(w[:, :-aux] for w, _ in layers), one.hidden, two.hidden, model.fc3.weight]
        biases = [None, None, None, one.hidden_bias, two.hidden_bias, model.fc3.bias]
        self.fixed: dict[str, Any] = {
            "mode": model.shape.mode,
            "of_sample": weight[:, 0].contiguous(),
        }
        for name, matrix, offset in zip(_PRODUCTS, inner, biases, strict=True):
            self.fixed |= {name: matrix, f"{name}_bias": offset}
        self.products = _products(self.fixed, folds)
        self.checked = _checks.setdefault(model, Checked(GRAPHS, _DIFFERING_SHARE))

    def run(self, mels: Tensor, aux: Tensor, uniform: Tensor, logistic: Tensor) -> Tensor:
        a1, *later = aux.chunk(4, 2)
        inputs = zip(self.given, (torch.cat([mels, a1], 2), *later), strict=True)
        known = (product(x.flatten(0, 1)).view(*x.shape[:2], -1) for product, x in inputs)
        chunk = dict(zip(_SEQUENCES, (*known, uniform, logistic), strict=True))

        def graphed() -> Tensors:
            more = 0, 0, 0, 0, 0, in_chunks(len(mels)) - len(mels)  # only a fold's end is short
            whole = {name: F.pad(x, more) if any(more) else x for name, x in chunk.items()}
            found = scan(_graph_body, self.fixed, self.state, whole)
            return found | {"samples": found["samples"][: len(mels)]}

        looped = functools.partial(_sampled, self.products, self.fixed | self.state | chunk)
        self.state = self.checked.run(looped, graphed, _differing_share, mels.device)
        return self.state.pop("samples")[..., 0].T


def _products(given: Mapping[str, Any], folds: int) -> list[PackedMatmul]:
    return [PackedMatmul(given[name], folds, given[f"{name}_bias"]) for name in _PRODUCTS]


def _graph_body(**given: Any) -> Tensors:
    return _sampled(_products(given, len(given["sample"])), given)


def _sampled(products: Sequence[PackedMatmul], given: Mapping[str, Any]) -> Tensors:
    into_gru, fc1, fc2, recur1, recur2, last = products
    sample, first, second, samples = given["sample"], given["first"], given["second"], []
    widths = [first.shape[1], 3 * first.shape[1]]
    for start, at_gru, at_fc1, at_fc2, *noise in zip(
        *map(given.__getitem__, _SEQUENCES), strict=True
    ):
        x, gates = torch.addcmul(start, sample, given["of_sample"]).split_with_sizes(widths, 1)
        first = gru_step(gates, recur1(first), first)
        x = x + first
        second = gru_step(into_gru(x).add_(at_gru), recur2(second), second)
        x = fc1(x.add_(second)).add_(at_fc1).relu_()
        samples.append(sample := _draw(given["mode"], last(fc2(x).add_(at_fc2).relu_()), *noise))
    return {"samples": torch.stack(samples), "sample": sample, "first": first, "second": second}


def _differing_share(found: Tensors, wanted: Tensors) -> float:
    return 1 - torch.isclose(found["samples"], wanted["samples"], atol=1e-3).float().mean().item()
