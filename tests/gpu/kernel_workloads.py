"""Calls that launch each Triton kernel as a full-size model does, for compiling it without a GPU.

To add kernels, write a function with ``@workload`` that calls their operator, forward and backward.
It runs with the Triton kernels on and with ``meta`` as the default device, so sizes cost nothing.
Each distinct launch is compiled six times, so keep to the largest block sizes and to one dtype.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch

from halfstep.ops.ctc import ctc_losses
from halfstep.ops.mmi import Graphs, mmi_losses
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda import kernels

WORKLOADS: dict[str, Callable[[], None]] = {}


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
        fast_paths.enabled(frozenset({kernels.TRITON.name})),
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
def mmi():
    classes = 200
    log_probs = torch.empty(48, 256, classes, requires_grad=True)
    graphs = Graphs(
        phones=torch.empty(48, 384, dtype=torch.long),
        neighbours=torch.empty(48, 2, 6, 384, dtype=torch.long),
    )
    frames = torch.empty(48, dtype=torch.long)
    mmi_losses(log_probs, frames, graphs, torch.empty(classes, classes)).sum().backward()
