"""Calls that launch each Triton kernel as a full-size model does, for compiling it without a GPU.

To add kernels, write a function with ``@workload`` that calls their operator, forward and backward.
It runs with the Triton kernels on and with ``meta`` as the default device, so sizes cost nothing.
Each distinct launch is compiled six times, so keep to the largest block sizes and to one dtype.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch

from halfstep.models import conformer
from halfstep.models.subsampling import Subsampling
from halfstep.models.tacotron.attention import Attention
from halfstep.models.tacotron.layouts import PaddedSteps
from halfstep.ops import fusion, multi_head
from halfstep.ops.cross_entropy import summed_cross_entropy
from halfstep.ops.ctc import ctc_losses
from halfstep.ops.depthwise import DepthwiseConv
from halfstep.ops.dropout import Dropout
from halfstep.ops.layerdrop import run_layers
from halfstep.ops.masked_batch_norm import masked_batch_norm
from halfstep.ops.mmi import Graphs, mmi_losses
from halfstep.ops.monotonic import best_durations
from halfstep.ops.norm import add_norm, layer_norm
from halfstep.ops.packing import Packing
from halfstep.ops.recurrent import padded
from halfstep.ops.recurrent.cells import StateNoise
from halfstep.ops.recurrent.layer import Weights
from halfstep.ops.transducer import Joiner, rnnt_losses, tdt_losses
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda import kernels

WORKLOADS: dict[str, Callable[[], None]] = {}
NEED_TENSOR_CORES = {
    "attention",
    "conformer_matmuls",
    "conformer_matmuls_in_tf32",
    "tacotron",
    "tacotron2",
}
"""The workloads whose kernels are never launched on a GPU that is older than Ampere."""


class Launch(NamedTuple):
    """The arguments of one call of ``kernels.launch``."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


def workload(function):
    """Register a function under its name."""
    WORKLOADS[function.__name__] = function
    return function


def launches_of(name):
    """Run a workload, and list the launches that it makes in place of making them."""
    launches = []

    def record(kernel, grid, *arguments, **constants):
        launches.append(Launch(kernel, grid, arguments, constants))

    with (
        mock.patch.object(kernels, "launch", record),
        mock.patch.object(torch, "is_autocast_enabled", lambda *_: False),  # meta would raise
        fast_paths.enabled(kernels.KERNEL_PATHS),
        torch.device("meta"),
    ):
        WORKLOADS[name]()
    return launches


@workload
def ctc():
    log_probs = torch.empty(48, 256, 500, requires_grad=True)
    lengths = torch.empty(48, dtype=torch.long)
    labels = torch.empty(48, 256, dtype=torch.long)
    ctc_losses(log_probs, lengths, labels, lengths).sum().backward()


@workload
def monotonic_alignment():
    lengths = torch.empty(48, dtype=torch.long)
    best_durations(torch.empty(48, 896, 384), lengths, lengths)


@workload
def transducers():
    encoded = torch.empty(2, 375, 640, dtype=torch.float16, requires_grad=True)
    predicted = torch.empty(2, 61, 640, dtype=torch.float16)
    weight = torch.empty(1030, 640, dtype=torch.float16)
    lengths = torch.empty(2, dtype=torch.long)
    targets = (lengths, torch.empty(2, 60, dtype=torch.long), lengths)
    with mock.patch("torch.autocast"):
        rnnt_losses(
            encoded, predicted, Joiner(weight[:30], None, "tanh"), *targets
        ).sum().backward()
        joiner = Joiner(weight, None, "relu")
        tdt_losses(encoded, predicted, joiner, *targets, durations=range(5)).sum().backward()


def half_frames(width):
    return torch.empty(48 * 256, width, dtype=torch.bfloat16, requires_grad=True)


@workload
def norms_and_dropout():
    branch = half_frames(1920)
    normed = add_norm(torch.nn.LayerNorm(1920), branch.float(), branch, dropout=Dropout(0.1))
    torch.stack(normed).sum().backward()
    x = layer_norm(torch.nn.LayerNorm(256), half_frames(256), activation="silu")
    Dropout(0.1).after_activation("gelu", x).sum().backward()


@workload
def packed_frames():
    packing = Packing.of([256] * 48, torch.device("meta"))
    packing.pad(DepthwiseConv(256, 31).on_packed(half_frames(256), packing)).sum().backward()


@workload
def conformer_matmuls():
    config = conformer.ConformerConfig()
    packing = Packing.of([256] * 48, torch.device("meta"))
    subsampling = Subsampling(config.bands, config.front_channels, config.width).bfloat16()
    x = subsampling(torch.empty(48, 1027, config.bands).bfloat16(), packing)
    x = conformer.FeedForward(config).bfloat16()(x)
    positions = conformer.relative_positions(packing.time, config.width, x.device).bfloat16()
    conformer.Attention(config).bfloat16()(x, positions, packing, fused=False).sum().backward()


@workload
def conformer_matmuls_in_tf32():
    config = conformer.ConformerConfig()
    packing = Packing.of([256] * 48, torch.device("meta"))
    subsampling = Subsampling(config.bands, config.front_channels, config.width)
    x = subsampling(torch.empty(48, 1027, config.bands), packing)
    conformer.FeedForward(config)(x).sum().backward()


@workload
def mmi():
    classes = 200
    log_probs = torch.empty(48, 256, classes, requires_grad=True)
    graphs = Graphs(
        phones=torch.empty(48, 384, dtype=torch.long),
        neighbours=torch.empty(48, 2, 6, 384, dtype=torch.long),
    )
    frames = torch.empty(48, dtype=torch.long)
    mmi_losses(log_probs, frames, graphs, torch.empty(classes, classes)).sum().backward()


def attend(attention, cell, noise):
    """Run two steps of a Tacotron's attention in fp16, and give the contexts and their layout."""
    lengths = torch.ones(48, dtype=torch.long)
    steps = PaddedSteps(lengths, time=2)
    attention.query.half()
    memory = attention.make_memory(torch.ones(48, 200, attention.key.in_features), lengths)
    inputs = torch.ones(steps.frames, cell.input_size - attention.key.in_features).half()
    with mock.patch("torch.autocast"):
        attended = attention.unroll(Weights.of(cell.half()), inputs, memory, steps, noise, False)
    return attended.contexts, steps


@workload
def tacotron2():
    attention = Attention(query_width=1024, memory_width=512, width=128, filters=32, taps=31)
    noise = StateNoise(torch.ones(2 * 48, 1024))
    contexts, steps = attend(attention, torch.nn.LSTMCell(256 + 512, 1024), noise)
    masked_batch_norm(torch.nn.BatchNorm1d(512), contexts, steps.is_real).sum().backward()


@workload
def tacotron():
    attention = Attention(256, memory_width=256, width=256, filters=32, taps=31, sigmoid=True)
    contexts, _ = attend(attention, torch.nn.GRUCell(128 + 256, 256), noise=None)
    contexts.sum().backward()


@workload
def recurrent_layers():
    x = torch.empty(2, 48, 80, dtype=torch.float16)
    gru = torch.nn.GRU(80, 512, bidirectional=True).half()
    lstm = Weights.of(torch.nn.LSTMCell(80, 1024).half())
    zoneout = StateNoise(torch.empty(2, 48, 1024), is_zoneout=True)
    with mock.patch("torch.autocast"):
        padded.run_rnn(gru, x, torch.empty(48, dtype=torch.long)).sum().backward()
        padded.unroll(lstm, lstm.project(x), noise=zoneout).sum().backward()


@workload
def tacotrons_without_tensor_cores():
    with mock.patch.object(fusion, "has_tensor_cores", lambda _: False):
        tacotron2()
        tacotron()


@workload
def layerdrop():
    x = torch.empty(8192, 768, requires_grad=True)
    run_layers([torch.sin], torch.ones(1, dtype=torch.bool), x).sum().backward()


@workload
def cross_entropy():
    logits = torch.empty(64, 51904, dtype=torch.float16, requires_grad=True)
    summed_cross_entropy(logits, torch.zeros(64, dtype=torch.long)).backward()


@workload
def attention():
    joined = torch.empty(16, 768, 3 * 768, dtype=torch.float16, requires_grad=True)
    multi_head.attend([joined], heads=12, key_bias=torch.empty(768)).sum().backward()
    packing = Packing.fixed([768] * 16)
    multi_head.attend_packed([joined.flatten(0, 1)], 12, packing, dropout=0.1).sum().backward()
