"""Checkpoints in other projects' layouts, made here from those layouts' description."""

import torch
from torch import nn


def weights_of(**modules):
    """Keys are written with ``__`` for a dot. Batch norms lack a count, as old PyTorch's did."""
    return {
        f"{name.replace('__', '.')}.{key}": value
        for name, module in modules.items()
        for key, value in module.state_dict().items()
        if key != "num_batches_tracked"
    }


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def nvidia(symbols=148, old_wiring=False):
    layers = {
        "prenet__layers__0": linear(80, 6),
        "prenet__layers__1": linear(6, 6),
        "attention_layer__query_layer": linear(10, 4),
        "attention_layer__memory_layer": linear(8, 4),
        "attention_layer__v": linear(4, 1),
        "attention_layer__location_layer__location_dense": linear(2, 4),
        "linear_projection": nn.Linear(20, 80),
        "gate_layer": nn.Linear(20, 1),
    }
    return weights_of(
        embedding=nn.Embedding(symbols, 8),
        encoder__convolutions__0__0__conv=nn.Conv1d(8, 8, 5),
        encoder__convolutions__0__1=nn.BatchNorm1d(8),
        encoder__lstm=nn.LSTM(8, 4, bidirectional=True),
        decoder__attention_rnn=nn.LSTMCell(20 if old_wiring else 14, 10),
        decoder__decoder_rnn=nn.LSTMCell(14 if old_wiring else 18, 12),
        decoder__attention_layer__location_layer__location_conv__conv=nn.Conv1d(
            2, 2, 5, bias=False
        ),
        **{f"decoder__{name}__linear_layer": layer for name, layer in layers.items()},
        postnet__convolutions__0__0__conv=nn.Conv1d(80, 80, 5),
        postnet__convolutions__0__1=nn.BatchNorm1d(80),
    )


def cbhg(name, inputs):
    units = {
        "conv1d_bank__0": (inputs, 4, 1),
        "conv_project1": (4, 4, 3),
        "conv_project2": (4, inputs, 3),
    }
    modules = {f"{k}__conv": nn.Conv1d(*sizes, bias=False) for k, sizes in units.items()}
    modules |= {f"{k}__bnorm": nn.BatchNorm1d(sizes[1]) for k, sizes in units.items()}
    modules |= {"highways__0__W1": nn.Linear(4, 4), "highways__0__W2": nn.Linear(4, 4)}
    modules |= {"pre_highway": linear(inputs, 4)} if inputs != 4 else {}
    return {
        f"{name}__{k}": m for k, m in (modules | {"rnn": nn.GRU(4, 4, bidirectional=True)}).items()
    }


def first_fatchord(most_r):
    """Without a location term, a stop threshold or ``decoder.r``."""
    return {"step": torch.tensor([7000])} | weights_of(
        encoder__embedding=nn.Embedding(148, 6),
        encoder__pre_net__fc1=nn.Linear(6, 6),
        encoder__pre_net__fc2=nn.Linear(6, 4),
        **cbhg("encoder__cbhg", 4),
        encoder_proj=linear(8, 8),
        decoder__prenet__fc1=nn.Linear(80, 6),
        decoder__prenet__fc2=nn.Linear(6, 4),
        decoder__attn_net__W=linear(8, 8),
        decoder__attn_net__v=linear(8, 1),
        decoder__attn_rnn=nn.GRUCell(12, 8),
        decoder__rnn_input=nn.Linear(16, 6),
        decoder__res_rnn1=nn.LSTMCell(6, 6),
        decoder__res_rnn2=nn.LSTMCell(6, 6),
        decoder__mel_proj=linear(6, 80 * most_r),
        **cbhg("postnet", 80),
        post_proj=linear(8, 80),
    )


def sv2tts_synthesizer():
    """With a stop token, 66 symbols, and room for a speaker embedding of 5."""
    return first_fatchord(20) | weights_of(
        encoder__embedding=nn.Embedding(66, 6),
        encoder_proj=linear(13, 8),
        decoder__attn_rnn=nn.GRUCell(17, 8),
        decoder__rnn_input=nn.Linear(21, 6),
        decoder__attn_net__W=nn.Linear(8, 8),
        decoder__attn_net__conv=nn.Conv1d(1, 2, 5),
        decoder__attn_net__L=linear(2, 8),
        decoder__stop_proj=nn.Linear(19, 1),
    )


def ge2e():
    scale = {"similarity_weight": torch.tensor([10.0]), "similarity_bias": torch.tensor([-5.0])}
    return scale | weights_of(lstm=nn.LSTM(40, 6, 2), linear=nn.Linear(6, 5))


def wavernn(factors=(5, 5, 8)):
    filters = {
        f"upsample__up_layers__{2 * i + 1}": nn.Conv2d(1, 1, (1, 2 * s + 1), bias=False)
        for i, s in enumerate(factors)
    }
    return {"step": torch.tensor([9])} | weights_of(
        upsample__resnet__conv_in=nn.Conv1d(80, 4, 5, bias=False),
        upsample__resnet__batch_norm=nn.BatchNorm1d(4),
        upsample__resnet__conv_out=nn.Conv1d(4, 8, 1),
        **filters,
        I=nn.Linear(83, 6),
        rnn1=nn.GRU(6, 6),
        rnn2=nn.GRU(8, 6),
        fc1=nn.Linear(8, 6),
        fc2=nn.Linear(8, 6),
        fc3=nn.Linear(6, 512),
    )


def adam(weights):
    """Keyed by memory addresses, as old PyTorch did. Each moment tells its parameter's place."""
    keys = [key for key in weights if "running" not in key]
    state = {
        10**14 - at: {"step": 40, "exp_avg": 0 * weights[k] + at, "exp_avg_sq": 0 * weights[k] + 1}
        for at, k in enumerate(keys)
        if k != "step"
    }
    return {"state": state, "param_groups": [{"params": [10**14 - at for at in range(len(keys))]}]}
