"""Generating a waveform as a batch of overlapping folds, a sample at a time."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.models.recurrent.cells import gru_step
from halfstep.models.recurrent.layer import Weights
from halfstep.models.recurrent.product import Product
from halfstep.models.wavernn import outputs
from halfstep.models.wavernn.model import MARGIN, WaveRnn

CHUNK = 64
"""The steps whose conditioning is computed at once."""

_MOST_FOLDS = {"cpu": 64}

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
                noise = torch.rand(2, *places.shape, 1, generator=generator).to(mels)
                draws = (
                    functools.partial(_draw, shape.mode, uniform, logistic)
                    for uniform, logistic in zip(noise[0], noise[1].logit(1e-5), strict=True)
                )
                yield torch.cat(list(loop.run(upsampled, aux[frames, 0], draws)), 1)

    count = -(-size // CHUNK)
    parts = list(track(chunks(), count * len(groups)))
    folds = torch.cat([torch.cat(parts[at : at + count], 1) for at in range(0, len(parts), count)])
    folds = outputs.expanded(folds, shape.bits) if shape.is_companded else folds
    return (unfold(folds, overlap) if len(folds) > 1 else folds[0])[:length]


def _draw(mode: str, uniform: Tensor, logistic: Tensor, x: Tensor) -> Tensor:
    if mode == "mol":
        return outputs.draw_mixture(x, uniform, logistic)
    return outputs.draw_class(x, uniform)


Draws = Iterable[Callable[[Tensor], Tensor]]


class _PlainLoop:
    """The network's layers as they stand: the twin that tests compare with."""

    def __init__(self, model: WaveRnn, folds: int) -> None:
        self.model, self.sample = model, model.fc3.weight.new_zeros(folds, 1)
        self.first = self.second = self.sample.new_zeros(folds, model.shape.rnn)

    def run(self, mels: Tensor, aux: Tensor, draws: Draws) -> Iterator[Tensor]:
        model = self.model
        for mel, features, draw in zip(mels, aux, draws, strict=True):
            a1, a2, a3, a4 = features.chunk(4, 1)
            x = model.embed(torch.cat([self.sample, mel, a1], 1))
            self.first = torch.gru_cell(x, self.first, *model.rnn1._flat_weights)  # type: ignore[arg-type]
            x = x + self.first
            both = torch.cat([x, a2], 1)
            self.second = torch.gru_cell(both, self.second, *model.rnn2._flat_weights)  # type: ignore[arg-type]
            x = model.fc1(torch.cat([x + self.second, a3], 1)).relu()
            self.sample = draw(model.fc3(model.fc2(torch.cat([x, a4], 1)).relu()))
            yield self.sample


class _Loop(_PlainLoop):
    """All that follows from the mels is computed for a chunk at once, outside the loop."""

    def __init__(self, model: WaveRnn, folds: int) -> None:
        super().__init__(model, folds)
        one, two, width = (
            Weights.of(model.rnn1, "_l0"),
            Weights.of(model.rnn2, "_l0"),
            model.shape.rnn,
        )
        weight, bias = model.through_embedding()
        weight, bias = torch.cat([model.embed.weight, weight]), torch.cat([model.embed.bias, bias])
        self.of_sample, self.widths = weight[:, 0].contiguous(), [width, 3 * width]
        layers = (
            (two.input, two.input_bias),
            *((fc.weight, fc.bias) for fc in (model.fc1, model.fc2)),
        )
        aux = model.shape.aux // 4
        given = [(weight[:, 1:], bias), *((w[:, -aux:], b) for w, b in layers)]
        self.given = [Product(w, folds * CHUNK, b) for w, b in given]
        self.inner = [Product(w[:, :-aux], folds) for w, _ in layers]
        self.recurrent = [Product(gru.hidden, folds, gru.hidden_bias) for gru in (one, two)]
        self.last = Product(model.fc3.weight, folds, model.fc3.bias)

    def run(self, mels: Tensor, aux: Tensor, draws: Draws) -> Iterator[Tensor]:
        a1, *later = aux.chunk(4, 2)
        inputs = zip(self.given, (torch.cat([mels, a1], 2), *later), strict=True)
        known = (product(x.flatten(0, 1)).view(*x.shape[:2], -1) for product, x in inputs)
        (recur1, recur2), (into_gru, fc1, fc2) = self.recurrent, self.inner
        for start, second, third, fourth, draw in zip(*known, draws, strict=True):
            x, gates = start.addcmul_(self.sample, self.of_sample).split_with_sizes(self.widths, 1)
            self.first = gru_step(gates, recur1(self.first), self.first)[0]
            x = x + self.first
            self.second = gru_step(into_gru(x).add_(second), recur2(self.second), self.second)[0]
            x = fc1(x.add_(self.second)).add_(third).relu_()
            self.sample = draw(self.last(fc2(x).add_(fourth).relu_()))
            yield self.sample
