"""Word times, from where Whisper's decoder attends and from where there is speech."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from halfstep.data.audio import activity
from halfstep.data.audio.activity import FRAMES_PER_SECOND, Mask
from halfstep.decoding.words import Word, from_tokens
from halfstep.recipes.common.hugging_face import HfModel

_INCOMPLETE_CHARACTER = "\ufffd"
_MEDIAN_FRAMES = 7
_GAP_IN_A_WORD_FRAMES = 7
"""As long as the closure of a stop consonant may last."""


class TimedToken(NamedTuple):
    """A token of the text, with its times in seconds."""

    id: int
    start: float
    end: float
    probability: float


def timed_tokens(
    hf_model: HfModel, encoded: Tensor, prompt: Sequence[int], text: Sequence[int], frames: int
) -> list[TimedToken]:
    """Time each token of a text that the model has written after the prompt.

    ``encoded`` is ``(1, positions, width)``, of which the first ``frames`` hold audio.
    """
    # A position attends to the token that it predicts. The last predicts the end of the text.
    first = len(prompt) - 1
    logits, scores = _decode_with_attention(hf_model, encoded, [*prompt, *text])
    probabilities = logits[first:-1].float().softmax(-1)[range(len(text)), text].tolist()
    weights = scores[:, first:, :frames].softmax(-1)
    deviation, mean = torch.std_mean(weights, dim=1, keepdim=True, correction=0)
    standardised = (weights - mean) / deviation.clamp(min=1e-12)
    padded = F.pad(standardised, (_MEDIAN_FRAMES // 2,) * 2, mode="replicate")
    smoothed = padded.unfold(-1, _MEDIAN_FRAMES, 1).median(-1).values
    starts = (monotonic_starts(smoothed.mean(0).numpy()) / FRAMES_PER_SECOND).tolist()
    return list(map(TimedToken, text, starts[:-1], starts[1:], probabilities))


def as_words(tokens: Sequence[TimedToken], decode: Callable[[list[int]], str]) -> list[Word]:
    """Join tokens into words."""
    fragments = []
    pending: list[TimedToken] = []
    for count, token in enumerate(tokens, 1):
        pending.append(token)
        text = decode([part.id for part in pending])
        # A token may hold part of a character, which then waits for the rest.
        if not text.endswith(_INCOMPLETE_CHARACTER) or count == len(tokens):
            confidence = min(part.probability for part in pending)
            fragments.append(Word(text, pending[0].start, token.end, confidence=confidence))
            pending = []
    return from_tokens(fragments)


def monotonic_starts(scores: NDArray[Any]) -> NDArray[np.float64]:
    """Give each token's first frame on the best path through ``(tokens, frames)``.

    Every token gets some time: frames are divided if there are fewer of them than tokens.
    """
    tokens = len(scores)
    parts = -(-tokens // scores.shape[1])
    scores = scores.repeat(parts, axis=1)
    totals = np.full(tokens, -np.inf)
    totals[0] = scores[0, 0]
    is_entered = np.zeros(scores.shape, bool)
    for frame in range(1, scores.shape[1]):
        from_previous = np.concatenate([[-np.inf], totals[:-1]])
        is_entered[:, frame] = from_previous > totals
        totals = np.maximum(totals, from_previous) + scores[:, frame]

    starts = np.zeros(tokens)
    token = tokens - 1
    for frame in reversed(range(scores.shape[1])):
        if is_entered[token, frame]:
            starts[token] = frame / parts
            token -= 1
    return starts


def fitted_to_speech(words: Sequence[Word], is_speech: Mask) -> list[Word]:
    """Take the pauses out of the words' times, since the alignment gives every frame to a token.

    A word moves into the stretch of speech that it overlaps most, and the words of a stretch
    then fill it.
    """
    stretches = np.array(activity.runs(activity.bridged(is_speech, _GAP_IN_A_WORD_FRAMES)))
    if not len(stretches):
        return list(words)
    starts, ends = stretches.T / FRAMES_PER_SECOND

    homes: list[int | None] = []
    for word in words:
        overlaps = np.minimum(ends, word.end) - np.maximum(starts, word.start)
        homes.append(int(overlaps.argmax()) if overlaps.max() > 0 else None)

    fitted: list[Word] = []
    for index, (word, home) in enumerate(zip(words, homes, strict=True)):
        if home is not None:
            start = max(float(starts[home]), fitted[-1].end if fitted else 0.0)
            end = float(ends[home])
            is_last = index + 1 == len(words)
            if not is_last and homes[index + 1] in (home, None):
                end = min(end, max(word.end, words[index + 1].start))
            word = replace(word, start=start, end=end)
        fitted.append(word)
    return fitted


def _decode_with_attention(
    hf_model: HfModel, encoded: Tensor, tokens: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Give the logits ``(tokens, classes)``, and cross-attention ``(heads, tokens, positions)``.

    The alignment heads' scores are computed from their queries and keys, since fused attention
    kernels keep no weights.
    """
    heads = alignment_heads(hf_model)
    attentions = [layer.encoder_attn for layer in hf_model.model.decoder.layers]
    projected: dict[nn.Module, Tensor] = {}

    def keep(projection: nn.Module, _inputs: Any, output: Tensor) -> None:
        projected[projection] = output[0].unflatten(-1, (attentions[0].num_heads, -1))

    with ExitStack() as hooks:
        for layer in {layer for layer, _ in heads}:
            for projection in (attentions[layer].q_proj, attentions[layer].k_proj):
                hooks.enter_context(projection.register_forward_hook(keep))
        input_ids = torch.tensor([tokens], device=encoded.device)
        output = hf_model(encoder_outputs=(encoded,), decoder_input_ids=input_ids, use_cache=False)

    scores = []
    for layer, head in heads:
        queries = projected[attentions[layer].q_proj][:, head].float()
        keys = projected[attentions[layer].k_proj][:, head].float()
        with torch.autocast(encoded.device.type, enabled=False):
            scores.append(queries @ keys.T * attentions[layer].scaling)
    return output.logits[0], torch.stack(scores).cpu()


def alignment_heads(hf_model: HfModel) -> list[tuple[int, int]]:
    """Give the layer and head of those that the checkpoint names, or else of the upper half."""
    config = hf_model.config
    named = getattr(hf_model.generation_config, "alignment_heads", None) or ()
    # A distilled model may still name the heads of its teacher.
    if named and all(layer < config.decoder_layers for layer, _ in named):
        return [(layer, head) for layer, head in named]
    layers = range(config.decoder_layers // 2, config.decoder_layers)
    return [(layer, head) for layer in layers for head in range(config.decoder_attention_heads)]
