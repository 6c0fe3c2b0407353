"""Generating a waveform a sample at a time, as a batch of overlapping stretches called *folds*."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.models.wavernn import graphed_sampling, outputs
from halfstep.models.wavernn.model import MARGIN, WaveRnn
from halfstep.models.wavernn.sampling import (
    CHUNK_STEPS,
    Chunk,
    FastLoop,
    Generated,
    State,
    initial_state,
    run_reference,
)
from halfstep.runtime.checked import CheckedFastPath
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.cuda.transfer import send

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

    def generate_chunks() -> Iterator[Tensor]:
        for batch_starts in batches:
            run = _chunk_function(model, folds=len(batch_starts))
            state = initial_state(model, folds=len(batch_starts))
            for offsets in torch.arange(fold_length, device=mels.device).split(CHUNK_STEPS):
                positions = (offsets[:, None] + batch_starts).clamp(max=length - 1)
                noise = _draw_noise(positions.shape, generator, like=mels)
                samples, state = run(Chunk(*conditioning.at(positions), *noise), state)
                yield samples

    chunks_per_fold = math.ceil(fold_length / CHUNK_STEPS)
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


def _chunk_function(model: WaveRnn, folds: int) -> Callable[[Chunk, State], Generated]:
    """Choose what generates the chunks of this many folds."""
    if model.use_reference:
        return partial(run_reference, model)
    loop = FastLoop(model, folds)
    check = _checks.setdefault(model, CheckedFastPath(GRAPHS, _MOST_DIFFERING_SHARE))

    def run(chunk: Chunk, state: State) -> Generated:
        eagerly = partial(loop.run, chunk, state)
        by_graph = partial(graphed_sampling.run, model, chunk, state)
        return check.run(eagerly, by_graph, _differing_share, chunk.mels.device)

    return run


def _differing_share(actual: Generated, expected: Generated) -> float:
    is_close = torch.isclose(actual.samples, expected.samples, atol=1e-3)
    return 1 - is_close.float().mean().item()
