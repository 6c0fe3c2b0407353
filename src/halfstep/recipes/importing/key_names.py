"""Translating the state-dict keys of other projects into halfstep's."""

import re
from collections.abc import Iterable, Sequence

Rules = Sequence[tuple[str, str]]
"""Regular expressions with their replacements. Each applies to the result of those before it."""

TACOTRON2: Rules = (
    (r"\.linear_layer", ""),
    (r"^encoder\.(convolutions\.\d+)\.0", r"\1"),
    (r"^encoder\.(convolutions\.\d+)\.1", r"\1.norm"),
    (r"^postnet\.convolutions\.(\d+)\.0", r"postnet.\1"),
    (r"^postnet\.convolutions\.(\d+)\.1", r"postnet.\1.norm"),
    (r"^encoder\.lstm", "encoder_rnn"),
    (r"^decoder\.", ""),
    (r"^attention_layer\.query_layer", "attention.query"),
    (r"^attention_layer\.memory_layer", "attention.key"),
    (r"^attention_layer\.v", "attention.score"),
    (r"^attention_layer.*location_conv\.conv", "attention.filters"),
    (r"^attention_layer.*location_dense", "attention.location"),
    (r"^linear_projection", "frames"),
    (r"^gate_layer", "stop"),
)

TACOTRON: Rules = (
    (r"^encoder\.embedding", "embedding"),
    (r"^encoder\.pre_net", "encoder_prenet"),
    (r"^encoder\.cbhg", "encoder"),
    (r"^encoder_proj", "attention.key"),
    (r"^decoder\.", ""),
    (r"prenet\.fc1", "prenet.layers.0"),
    (r"prenet\.fc2", "prenet.layers.1"),
    (r"conv1d_bank", "bank"),
    (r"bnorm", "norm"),
    (r"conv_project1", "first"),
    (r"conv_project2", "second"),
    (r"pre_highway", "widen"),
    (r"\.W1\.", ".value."),
    (r"\.W2\.", ".gate."),
    (r"^attn_net\.conv", "attention.filters"),
    (r"^attn_net\.L", "attention.location"),
    (r"^attn_net\.W", "attention.query"),
    (r"^attn_net\.v", "attention.score"),
    (r"^attn_rnn", "attention_rnn"),
    (r"^rnn_input", "merge"),
    (r"^res_rnn1", "first_rnn"),
    (r"^res_rnn2", "second_rnn"),
    (r"^mel_proj", "frames"),
    (r"^stop_proj", "stop"),
    (r"^post_proj", "post_frames"),
)

WAVERNN: Rules = (
    (r"^upsample\.resnet\.layers", "conditioning.blocks"),
    (r"^upsample\.resnet", "conditioning"),
    (r"batch_norm", "norm"),
    (r"^upsample\.up_layers\.(\d+).*", r"conditioning.filters.\1"),
    (r"^I\.", "embed."),
)


def translate(keys: Iterable[str], rules: Rules) -> dict[str, str]:
    """Give halfstep's name for each key."""
    names = {}
    for key in keys:
        name = key
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        names[key] = name
    return names
