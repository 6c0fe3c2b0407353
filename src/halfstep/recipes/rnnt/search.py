"""Greedy and beam search for a transducer with a stateless predictor and one label a frame."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfstep.decoding.words import Word, from_tokens
from halfstep.models.transducer import BLANK, Decoder
from halfstep.precision import inference


class Token(NamedTuple):
    """A label, with the frame that emitted it and its log-probability there."""

    label: int
    frame: int
    log_prob: float


@dataclass(frozen=True)
class _Path:
    """A hypothesis of the beam."""

    labels: tuple[int, ...]
    tokens: tuple[Token, ...]
    """Those of its likeliest alignment."""
    score: float
    """The log-probability of all its alignments that stayed in the beam."""


def greedy_search(decoder: Decoder, encoded: Tensor, lengths: Sequence[int]) -> list[list[Token]]:
    """Take each frame's likeliest class, for all rows of ``(batch, time, width)`` at once.

    It waits for the device only after the last frame.
    """
    contexts = encoded.new_full((len(encoded), decoder.context), BLANK, dtype=torch.long)
    labels_by_frame = []
    log_probs_by_frame = []
    for frame in encoded.unbind(1)[: max(lengths)]:
        log_probs, labels = _log_probs(decoder, frame, contexts).max(1, keepdim=True)
        advanced = torch.cat([contexts[:, 1:], labels], dim=1)
        contexts = torch.where(labels == BLANK, contexts, advanced)
        labels_by_frame.append(labels)
        log_probs_by_frame.append(log_probs)

    all_labels = torch.cat(labels_by_frame, dim=1).tolist()
    all_log_probs = inference.checked(torch.cat(log_probs_by_frame, dim=1)).tolist()
    return [
        [Token(label, at, row[at]) for at, label in enumerate(path[:length]) if label != BLANK]
        for path, row, length in zip(all_labels, all_log_probs, lengths, strict=True)
    ]


def beam_search(decoder: Decoder, encoded: Tensor, beam: int) -> list[Sequence[Token]]:
    """Give up to ``beam`` sequences of labels for ``(time, width)``, the likeliest first.

    The alignments of one sequence are merged, and their probabilities added.
    """
    start = (BLANK,) * decoder.context
    paths = [_Path(labels=(), tokens=(), score=0.0)]
    for at, frame in enumerate(encoded):
        contexts = [(start + path.labels[-len(start) :])[-len(start) :] for path in paths]
        log_probs = _log_probs(decoder, frame, torch.tensor(contexts, device=encoded.device))
        paths = _extended(paths, inference.checked(log_probs).cpu().double(), at, beam)
    return [path.tokens for path in sorted(paths, key=lambda path: -path.score)]


def _extended(paths: Sequence[_Path], log_probs: Tensor, frame: int, beam: int) -> list[_Path]:
    """Give the best ways to go on from the paths, whose next class has ``(paths, classes)``."""
    scores = log_probs + log_probs.new_tensor([path.score for path in paths])[:, None]
    best_scores, best = scores.flatten().topk(min(beam, scores.numel()))
    merged: dict[tuple[int, ...], _Path] = {}
    for score, index in zip(best_scores.tolist(), best.tolist(), strict=True):
        row, label = divmod(index, scores.shape[1])
        labels = paths[row].labels
        tokens = paths[row].tokens
        if label != BLANK:
            labels += (label,)
            tokens += (Token(label, frame, log_prob=score - paths[row].score),)
        if labels in merged:
            likelier = merged[labels]
            merged[labels] = replace(likelier, score=float(np.logaddexp(likelier.score, score)))
        else:
            merged[labels] = _Path(labels, tokens, score)
    return list(merged.values())


def _log_probs(decoder: Decoder, frames: Tensor, contexts: Tensor) -> Tensor:
    return decoder.joiner.logits(frames, decoder.predictor(contexts)).float().log_softmax(-1)


def timed_words(
    tokens: Sequence[Token], ctc_path: Sequence[int], spellings: Sequence[str], frame_seconds: float
) -> list[Word]:
    """Join tokens into timed words. ``ctc_path`` is the CTC head's likeliest class of each frame.

    A transducer only tells where a token is emitted. It lasts while that path stays on its label.
    """
    limits = [*(token.frame for token in tokens), len(ctc_path)][1:]
    timed = []
    for token, limit in zip(tokens, limits, strict=True):
        end = token.frame + 1
        while end < limit and ctc_path[end] == token.label:
            end += 1
        times = (token.frame * frame_seconds, end * frame_seconds)
        timed.append(Word(spellings[token.label], *times, confidence=float(np.exp(token.log_prob))))
    return from_tokens(timed)
