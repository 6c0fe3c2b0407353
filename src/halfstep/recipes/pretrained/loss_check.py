"""Checking on real clips, before training, that the loss is what it should be.

Training follows ``Kind.losses``. That must equal the loss by its definition, for each clip alone
and in a padded batch. The model's own loss is then held against it, and is never used.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfstep.data.batching.unusable import Unusable
from halfstep.precision.formats import FP32
from halfstep.recipes.common.hugging_face import HfModel
from halfstep.recipes.pretrained.batches import Batch, Clip
from halfstep.recipes.pretrained.clips import Clips
from halfstep.recipes.pretrained.kind import Kind
from halfstep.runtime import trees
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system.console import say, warn

_SAME_LOGITS = 5e-5
"""The relative rounding error of two losses that come from the same logits."""
_SAME_MODEL = 2e-3
"""That of two passes of different shapes."""
_NEGLIGIBLE_LOSS = 1e-5
_CANDIDATES = 16
_CHECKED = 3


class Finding(NamedTuple):
    """What the model's own loss does."""

    words: str
    """They complete "The model's own loss ..."."""
    is_wrong: bool


def sample(clips: Clips) -> list[Clip]:
    """Choose a few short clips whose audio and labels differ in length, so both get padding."""
    by_length = np.argsort(clips.seconds, kind="stable")
    count = len(clips) if len(clips) <= _CANDIDATES else len(clips) // 2
    places = np.unique(np.linspace(0, count - 1, _CANDIDATES).astype(int))
    candidates = []
    for index in by_length[places]:
        with suppress(Unusable):  # which is named when training comes to it
            clip = clips[index]
            if clips.can_learn(clip):
                candidates.append(clip)
    if len(candidates) <= _CHECKED:
        return candidates
    shortest, *others, longest = candidates
    odd_one = max(others, key=lambda clip: abs(len(clip.labels) - len(longest.labels)))
    return [shortest, odd_one, longest]


def check(kind: Kind, model: HfModel, clips: Sequence[Clip]) -> None:
    """Refuse a model for which halfstep's loss is wrong, and say whether its own is right."""
    if not clips:
        raise UsageError("None of the clips that were tried can be read. Run 'halfstep check'.")
    with _exactly(model):
        for clip in clips:
            _require_definition(kind, model, _batch(kind, model, [clip]))
        finding = _examine_own_loss(kind, model, clips)
    if finding and finding.is_wrong:
        warn(
            f"The loss that this model computes in transformers is wrong: it {finding.words}. "
            "halfstep trains on the right one.",
            "wrong_loss",
        )
        return
    checked = f"The loss is right on {len(clips)} clip(s), and is summed by token."
    if finding:
        say(f"{checked} The model's own {finding.words}, and is not used.")
    else:
        say(f"{checked} The model's own agrees.")


def padding_changes_loss(kind: Kind, model: HfModel, clips: Sequence[Clip]) -> bool:
    """Tell whether any clip has another loss in a padded batch than by itself."""
    if len(clips) < 2:
        return False
    with _exactly(model):
        padded = kind.losses(model, _batch(kind, model, clips))
        alone = torch.cat([kind.losses(model, _batch(kind, model, [clip])) for clip in clips])
    # A loss near zero has no relative precision.
    errors = (padded - alone).abs() / alone.clamp(min=1)
    return not bool((errors <= _SAME_MODEL).all())


@contextmanager
def _exactly(model: HfModel) -> Iterator[None]:
    assert not model.training
    with torch.no_grad(), FP32.kernels(model, model.device):
        yield


def _batch(kind: Kind, model: HfModel, clips: Sequence[Clip]) -> Batch:
    batch: Batch = trees.map_tensors(lambda tensor: tensor.to(model.device), kind.collate(clips))
    return batch


def _require_definition(kind: Kind, model: HfModel, batch: Batch) -> None:
    trained = float(kind.losses(model, batch).sum())
    defined = kind.plain_loss(model, batch)
    if math.isnan(trained):
        raise UsageError(
            f"{kind.checkpoint} gives NaN for {batch.ids[0]} in fp32, before any training. Its "
            "weights are damaged, or its feature extractor is not its own."
        )
    if not math.isclose(trained, defined, rel_tol=_SAME_MODEL, abs_tol=_SAME_MODEL):
        raise UsageError(
            f"halfstep cannot train {kind.checkpoint}, which does not work as other {kind.name} "
            f"models do. The loss of {batch.ids[0]} would be {trained:.4f} in training, but the "
            f"model gives that transcript {defined:.4f} when it decodes."
        )


def _examine_own_loss(kind: Kind, model: HfModel, clips: Sequence[Clip]) -> Finding | None:
    """Compare the model's loss with the right one: first without any padding, then with it."""
    longest = _batch(kind, model, clips[-1:])
    padded = _batch(kind, model, clips)
    try:
        own_alone = kind.own_loss(model, longest)
    except Exception as error:  # transformers' transducer loss needs torchaudio, for one
        return Finding(f"cannot be computed here ({first_line(error)})", is_wrong=False)
    if own_alone is None:
        return Finding("is missing", is_wrong=False)

    total = kind.losses(model, longest).sum()
    count = longest.label_lengths.sum()
    if not _is_either(own_alone, total, total / count):
        for words, mistaken in kind.known_mistakes(model, longest).items():
            if _is_either(own_alone, mistaken.total, mistaken.total / mistaken.count):
                return Finding(words, is_wrong=True)
        figures = f"{float(own_alone.sum()):.4f}, not {float(total / count):.4f} for each token"
        return Finding(f"is not the labels' log-likelihood ({figures})", is_wrong=True)

    try:
        own = kind.own_loss(model, padded)
    except Exception as error:
        return Finding(f"fails on padded labels ({first_line(error)})", is_wrong=True)
    assert own is not None
    losses = kind.losses(model, padded)
    if _is_either(own, losses.sum(), losses.sum() / padded.label_lengths.sum()):
        return None
    if _is_either(own, losses.mean(), (losses / padded.label_lengths).mean()):
        return Finding("is a mean over clips", is_wrong=False)
    return Finding("counts the padding", is_wrong=True)


def _is_either(loss: Tensor, *candidates: Tensor) -> bool:
    return any(
        math.isclose(float(loss.sum()), float(each), rel_tol=_SAME_LOGITS, abs_tol=_NEGLIGIBLE_LOSS)
        for each in candidates
    )
