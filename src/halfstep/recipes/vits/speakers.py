"""Which speakers a voice has, and fitting another voice's weights to them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from halfstep.checkpoint.codec import Tensors
from halfstep.data.corpus import holdout
from halfstep.data.corpus.records import Utterance
from halfstep.recipes.vits.description import Description

_WIDTH_TO_MODEL_WIDTH = 4 / 3
"""The paper's embeddings have 256 numbers, for a width of 192."""
_EMBEDDINGS = "emb_g.weight"
_WAVENET_CONDITION = ".cond_layer.bias"
_CONDITIONED_LAYERS = {"dec.cond": "dec.conv_pre", "dp.cond": "dp.pre"}
_NEW_SPEAKER_SPREAD = 0.1
_QUIET_CONDITION = 1e-2


def hold_out(utterances: Sequence[Utterance]) -> tuple[list[Utterance], list[Utterance]]:
    """Hold out utterances as usual, but never whole speakers: those would have no embedding."""
    _, held = holdout.hold_out([replace(utterance, speaker=None) for utterance in utterances])
    held_ids = {utterance.id for utterance in held}
    trained = {utterance.speaker for utterance in utterances if utterance.id not in held_ids}
    train: list[Utterance] = []
    dev: list[Utterance] = []
    for utterance in utterances:
        is_held_out = utterance.id in held_ids and utterance.speaker in trained
        (dev if is_held_out else train).append(utterance)
    return train, dev


def with_speakers(description: Description, names: Sequence[str]) -> Description:
    """Give a voice an embedding for each of these speakers, or none if they are not several."""
    config = description.config
    if len(names) < 2:
        config = replace(config, speakers=1, speaker_width=0)
        return replace(description, config=config, speakers=())
    width = config.speaker_width or round(_WIDTH_TO_MODEL_WIDTH * config.width)
    config = replace(config, speakers=len(names), speaker_width=width)
    return replace(description, config=config, speakers=tuple(names))


def fitted(weights: Tensors, old: Description, names: Sequence[str], initial: Tensors) -> Tensors:
    """Change a voice's weights for the speakers ``names``, so that it sounds as it did.

    A speaker that it knew keeps its embedding, and a new one starts near the mean of those.
    ``initial`` is the new model's random state dict.
    """
    if _EMBEDDINGS not in weights:
        return _with_quiet_conditions(weights, initial) if _EMBEDDINGS in initial else weights
    table = weights[_EMBEDDINGS]
    known = dict(zip(old.speakers, table, strict=False))
    mean = table.mean(dim=0)
    if _EMBEDDINGS not in initial:
        return _for_one_speaker(weights, known.get(names[0], mean) if names else mean)
    spread = _NEW_SPEAKER_SPREAD * (table - mean).square().mean().sqrt()
    new_rows = mean + spread * initial[_EMBEDDINGS]
    rows = [known.get(name, new_row) for name, new_row in zip(names, new_rows, strict=True)]
    return weights | {_EMBEDDINGS: torch.stack(rows)}


def _is_condition(name: str) -> bool:
    return ".cond." in name or ".cond_layer." in name


def _with_quiet_conditions(weights: Tensors, initial: Tensors) -> Tensors:
    """Add the layers by which embeddings reach a voice of one speaker, too weak to be heard."""
    added = {_EMBEDDINGS: initial[_EMBEDDINGS]}
    parts = {name.partition(".")[0] for name in weights}
    for name, tensor in initial.items():
        if _is_condition(name) and name.partition(".")[0] in parts:
            added[name] = tensor if name.endswith("weight_v") else _QUIET_CONDITION * tensor
    return weights | added


def _for_one_speaker(weights: Tensors, embedding: Tensor) -> Tensors:
    """Fold what one embedding adds to each layer into that layer's bias."""
    folded = {name: x for name, x in weights.items() if not _is_condition(name)}
    del folded[_EMBEDDINGS]

    def add(layer: str, shift: Tensor) -> None:
        folded[f"{layer}.bias"] = folded[f"{layer}.bias"] + shift

    for condition, layer in _CONDITIONED_LAYERS.items():
        add(
            layer,
            weights[f"{condition}.weight"][:, :, 0] @ embedding + weights[f"{condition}.bias"],
        )
    for name in weights:
        if not name.endswith(_WAVENET_CONDITION):
            continue
        wavenet = name.removesuffix(_WAVENET_CONDITION)
        directions = weights[f"{wavenet}.cond_layer.weight_v"][:, :, 0]
        gains = weights[f"{wavenet}.cond_layer.weight_g"].flatten() / directions.norm(dim=1)
        shifts = gains * (directions @ embedding) + weights[name]
        for number, shift in enumerate(shifts.split(len(folded[f"{wavenet}.in_layers.0.bias"]))):
            add(f"{wavenet}.in_layers.{number}", shift)
    return folded
