"""Tiny checkpoints in other projects' layouts, made here from those layouts' description."""

import torch
from torch import nn

BANDS = 80


def state_dict_of(modules):
    """Give the weights of modules by name. Batch norms lack their count, as old PyTorch's did."""
    weights = {}
    for name, module in modules.items():
        for key, weight in module.state_dict().items():
            if key != "num_batches_tracked":
                weights[f"{name}.{key}"] = weight
    return weights


def without_bias(inputs, outputs):
    """Make a linear layer that has no bias."""
    return nn.Linear(inputs, outputs, bias=False)


def nvidia(symbols=148, old_wiring=False):
    """Make NVIDIA's Tacotron 2. In its old wiring, the decoder's state drives the attention."""
    attention = "decoder.attention_layer"
    return state_dict_of(
        {
            "embedding": nn.Embedding(symbols, 8),
            "encoder.convolutions.0.0.conv": nn.Conv1d(8, 8, 5),
            "encoder.convolutions.0.1": nn.BatchNorm1d(8),
            "encoder.lstm": nn.LSTM(8, 4, bidirectional=True),
            "decoder.attention_rnn": nn.LSTMCell(20 if old_wiring else 14, 10),
            "decoder.decoder_rnn": nn.LSTMCell(14 if old_wiring else 18, 12),
            f"{attention}.location_layer.location_conv.conv": nn.Conv1d(2, 2, 5, bias=False),
            "decoder.prenet.layers.0.linear_layer": without_bias(BANDS, 6),
            "decoder.prenet.layers.1.linear_layer": without_bias(6, 6),
            f"{attention}.query_layer.linear_layer": without_bias(10, 4),
            f"{attention}.memory_layer.linear_layer": without_bias(8, 4),
            f"{attention}.v.linear_layer": without_bias(4, 1),
            f"{attention}.location_layer.location_dense.linear_layer": without_bias(2, 4),
            "decoder.linear_projection.linear_layer": nn.Linear(20, BANDS),
            "decoder.gate_layer.linear_layer": nn.Linear(20, 1),
            "postnet.convolutions.0.0.conv": nn.Conv1d(BANDS, BANDS, 5),
            "postnet.convolutions.0.1": nn.BatchNorm1d(BANDS),
        }
    )


def _cbhg(prefix, inputs):
    """Make the modules of one of fatchord's CBHG blocks, by name."""
    width = 4
    modules = {
        "conv1d_bank.0.conv": nn.Conv1d(inputs, width, 1, bias=False),
        "conv_project1.conv": nn.Conv1d(width, width, 3, bias=False),
        "conv_project2.conv": nn.Conv1d(width, inputs, 3, bias=False),
        "conv1d_bank.0.bnorm": nn.BatchNorm1d(width),
        "conv_project1.bnorm": nn.BatchNorm1d(width),
        "conv_project2.bnorm": nn.BatchNorm1d(inputs),
        "highways.0.W1": nn.Linear(width, width),
        "highways.0.W2": nn.Linear(width, width),
    }
    if inputs != width:
        modules["pre_highway"] = without_bias(inputs, width)
    modules["rnn"] = nn.GRU(width, width, bidirectional=True)
    return {f"{prefix}.{name}": module for name, module in modules.items()}


def first_fatchord(max_r):
    """Make fatchord's first Tacotron: without a location term, stop threshold or ``decoder.r``."""
    modules = {
        "encoder.embedding": nn.Embedding(148, 6),
        "encoder.pre_net.fc1": nn.Linear(6, 6),
        "encoder.pre_net.fc2": nn.Linear(6, 4),
        **_cbhg("encoder.cbhg", inputs=4),
        "encoder_proj": without_bias(8, 8),
        "decoder.prenet.fc1": nn.Linear(BANDS, 6),
        "decoder.prenet.fc2": nn.Linear(6, 4),
        "decoder.attn_net.W": without_bias(8, 8),
        "decoder.attn_net.v": without_bias(8, 1),
        "decoder.attn_rnn": nn.GRUCell(12, 8),
        "decoder.rnn_input": nn.Linear(16, 6),
        "decoder.res_rnn1": nn.LSTMCell(6, 6),
        "decoder.res_rnn2": nn.LSTMCell(6, 6),
        "decoder.mel_proj": without_bias(6, BANDS * max_r),
        **_cbhg("postnet", inputs=BANDS),
        "post_proj": without_bias(8, BANDS),
    }
    return {"step": torch.tensor([7000])} | state_dict_of(modules)


def sv2tts_synthesizer():
    """Make SV2TTS's Tacotron: with a stop token, 66 symbols, and speaker embeddings of size 5."""
    fatchords = first_fatchord(max_r=20)
    changed_modules = {
        "encoder.embedding": nn.Embedding(66, 6),
        "encoder_proj": without_bias(13, 8),
        "decoder.attn_rnn": nn.GRUCell(17, 8),
        "decoder.rnn_input": nn.Linear(21, 6),
        "decoder.attn_net.W": nn.Linear(8, 8),
        "decoder.attn_net.conv": nn.Conv1d(1, 2, 5),
        "decoder.attn_net.L": without_bias(2, 8),
        "decoder.stop_proj": nn.Linear(19, 1),
    }
    return fatchords | state_dict_of(changed_modules)


def ge2e():
    """Make SV2TTS's speaker encoder, with embeddings of size 5."""
    similarity = {
        "similarity_weight": torch.tensor([10.0]),
        "similarity_bias": torch.tensor([-5.0]),
    }
    return similarity | state_dict_of({"lstm": nn.LSTM(40, 6, 2), "linear": nn.Linear(6, 5)})


def wavernn(factors=(5, 5, 8)):
    """Make fatchord's or SV2TTS's WaveRNN, with 9-bit RAW output."""
    filters = {}
    for number, factor in enumerate(factors):
        taps = 2 * factor + 1
        filters[f"upsample.up_layers.{2 * number + 1}"] = nn.Conv2d(1, 1, (1, taps), bias=False)
    modules = {
        "upsample.resnet.conv_in": nn.Conv1d(BANDS, 4, 5, bias=False),
        "upsample.resnet.batch_norm": nn.BatchNorm1d(4),
        "upsample.resnet.conv_out": nn.Conv1d(4, 8, 1),
        **filters,
        "I": nn.Linear(83, 6),
        "rnn1": nn.GRU(6, 6),
        "rnn2": nn.GRU(8, 6),
        "fc1": nn.Linear(8, 6),
        "fc2": nn.Linear(8, 6),
        "fc3": nn.Linear(6, 512),
    }
    return {"step": torch.tensor([9])} | state_dict_of(modules)


def adam_state(weights):
    """Make Adam's state dict, in which ``exp_avg`` holds each parameter's place in the order."""
    parameter_keys = [key for key in weights if "running" not in key]
    addresses = []
    state = {}
    for place, key in enumerate(parameter_keys):
        address = 10**14 - place  # old PyTorch keyed the state by memory address
        addresses.append(address)
        if key != "step":
            state[address] = {
                "step": 40,
                "exp_avg": torch.full_like(weights[key], place),
                "exp_avg_sq": torch.ones_like(weights[key]),
            }
    return {"state": state, "param_groups": [{"params": addresses}]}
