"""Decoding with transformers' ``generate``, and the settings that it is run by."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from halfstep.decoding.words import Word
from halfstep.precision import inference
from halfstep.recipes.common import hf_checkpoints, hugging_face
from halfstep.recipes.common.hugging_face import HfConfig, HfModel, HfTokenizer
from halfstep.runtime.errors import UsageError

_ONLY_FOR_OTHER_SEARCHES = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "early_stopping",
    "length_penalty",
    "num_return_sequences",
)
"""transformers refuses to save greedy settings that have these."""


def load_config(name: str, config: HfConfig) -> HfConfig:
    """Give the settings of ``generate`` that the checkpoint's model will have once it is loaded."""
    for place in hf_checkpoints.places(name):
        if hf_checkpoints.has_file(place, "generation_config.json"):
            with hugging_face.loading(place) as transformers:
                return transformers.GenerationConfig.from_pretrained(place)
    return hugging_face.import_transformers().GenerationConfig.from_model_config(config)


class Ending(NamedTuple):
    """How a decoder says that it has finished."""

    token: int
    """The one that it is taught."""
    stops: tuple[int, ...]
    """All that end decoding."""

    @classmethod
    def of(cls, checkpoint: str, settings: HfConfig, tokenizer: HfTokenizer, classes: int) -> Self:
        """Take the tokenizer's end token if ``generate`` stops at that, or else its own."""
        listed = settings.eos_token_id
        listed = [listed] if isinstance(listed, int) else listed or []
        added = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
        own = tokenizer.eos_token_id
        # A config that was made for another tokenizer may name a token of ordinary text.
        stops = [token for token in listed if token < classes and (own is None or token in added)]
        if own is not None and own < classes:
            return cls(own, tuple(dict.fromkeys([*stops, own])))
        if not stops:
            raise UsageError(
                f"{checkpoint} has no end token, so its decoder could not learn to stop. Set "
                "eos_token_id in its generation_config.json."
            )
        return cls(stops[0], tuple(stops))


def make_greedy(settings: HfConfig, ending: Ending, most_tokens: int) -> None:
    """Change a model's settings of ``generate`` so that by default it decodes as halfstep does."""
    settings.num_beams = 1  # a pipeline would otherwise take 5
    settings.do_sample = False
    for name in _ONLY_FOR_OTHER_SEARCHES:
        setattr(settings, name, None)
    settings.eos_token_id = list(ending.stops) if len(ending.stops) > 1 else ending.token
    if settings.pad_token_id is None:
        settings.pad_token_id = ending.token
    settings.max_length = None
    settings.max_new_tokens = most_tokens


def greedy(
    model: HfModel, inputs: Mapping[str, Any], limits: Sequence[int], ending: Ending
) -> list[list[tuple[int, Word]]]:
    """Give each row's tokens before its end, each with its confidence, and at most its limit."""
    last_steps = torch.tensor(limits, device=model.device)
    tokens: list[Tensor] = []
    probabilities: list[Tensor] = []

    def choose(scores: Tensor) -> Tensor:
        # Tokens that are suppressed have minus infinity, which is no overflow.
        inference.checked(scores.amax(1))
        probability, token = scores.nan_to_num(nan=0).softmax(1).max(1)
        token = token.masked_fill(len(tokens) >= last_steps, ending.token)
        tokens.append(token)
        probabilities.append(probability)
        return token

    _generate(model, inputs, choose, max(limits))
    tokens_by_row = torch.stack(tokens, 1).tolist()
    probabilities_by_row = torch.stack(probabilities, 1).tolist()
    rows = []
    for its_tokens, its_probabilities in zip(tokens_by_row, probabilities_by_row, strict=True):
        row = []
        for token, probability in zip(its_tokens, its_probabilities, strict=True):
            if token in ending.stops:
                break
            row.append((token, Word("", confidence=probability)))
        rows.append(row)
    return rows


def logits_when_forced(model: HfModel, inputs: Mapping[str, Any], labels: Sequence[int]) -> Tensor:
    """Make one row write these tokens, and give the ``(tokens, classes)`` that it had for each."""
    remaining = iter(labels)

    def choose(scores: Tensor) -> Tensor:
        return torch.tensor([next(remaining)], device=scores.device)

    output = _generate(
        model, inputs, choose, len(labels), output_logits=True, return_dict_in_generate=True
    )
    return torch.cat(output.logits)


def _generate(
    model: HfModel,
    inputs: Mapping[str, Any],
    choose: Callable[[Tensor], Tensor],
    most_tokens: int,
    **settings: Any,
) -> Any:
    """Decode, and let ``choose`` pick each step's ``(rows,)`` tokens from ``(rows, classes)``."""
    transformers = hugging_face.import_transformers()

    def force(_: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -math.inf).scatter(1, choose(scores)[:, None], 0.0)

    stops = model.generation_config.eos_token_id
    return model.generate(
        **inputs,
        logits_processor=transformers.LogitsProcessorList([force]),
        max_new_tokens=most_tokens,
        pad_token_id=stops if isinstance(stops, int) else stops[0],
        **settings,
    )
