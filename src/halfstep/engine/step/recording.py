"""Warming passes up and capturing them as CUDA graphs, with the checks that they can be."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from halfstep.engine.step import graph_checks
from halfstep.engine.step.graph_checks import NotRecordable
from halfstep.engine.step.pass_config import PassConfig
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda.capture import Recorder
from halfstep.runtime.system import memory
from halfstep.runtime.system.console import warn

MAX_GRAPHS = 256
"""With this many, all are dropped. Most are then for settings that the model has left behind."""

MAX_RECORDINGS_IN_VAIN = 128
"""After this many recordings, new shapes run eagerly if most passes have needed a recording."""

_CAPTURE_OWN_BYTES = 1024
"""What PyTorch may allocate for the random generator in a capture."""

Replay = Callable[[], object]


class Recordable(NamedTuple):
    """Passes that are recorded together, each as one graph."""

    config: PassConfig
    passes: Sequence[Callable[[], object]]
    """Each may leave activations for the next. The last leaves none."""
    warm_up: Callable[[], object]
    """Runs the kernels of them all, and leaves no trace."""
    settings: Callable[[], Hashable]
    """Returns what the graphs depend on beside tensors' values."""


class PassRecorder:
    """Records passes into one memory pool, for as long as recording pays."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recorder = Recorder(device)
        self._checked_configs: set[PassConfig] = set()
        self._has_graphs = False
        self._pass_count = 0
        self._recording_count = 0
        self._has_stopped = False

    def release(self) -> bool:
        """Drop the graphs with their memory, and return whether there were any."""
        had_graphs = self._has_graphs
        self._has_graphs = False
        self._recorder.release()
        return had_graphs

    def count_pass(self) -> None:
        """Note a pass, whether it needs a recording or not."""
        self._pass_count += 1

    def should_stop(self) -> bool:
        """Return whether too few graphs are replayed to record any more, and say so once."""
        is_in_vain = self._recording_count >= max(MAX_RECORDINGS_IN_VAIN, self._pass_count / 2)
        if is_in_vain and not self._has_stopped:
            self._has_stopped = True
            warn(
                f"{self._recording_count} of {self._pass_count} passes needed a new CUDA graph, so "
                "no more are recorded. The batches have too many shapes, a setting of the model or "
                "the loss changes at each step, or memory is short."
            )
        return self._has_stopped

    def record(self, work: Recordable) -> list[Replay]:
        """Warm the passes up and capture them. That changes neither model nor generators."""
        self._recording_count += 1
        with graph_checks.refusing_host_randomness(self._device):
            is_warm = self._warm_up(work)
            if self._device.type == "cuda":
                torch.cuda.empty_cache()  # the allocator cannot free its cache during a capture
            settings = work.settings()
            passes = list(work.passes)
            if not is_warm:
                allocated = torch.cuda.memory_allocated(self._device)
                allowed = allocated + _CAPTURE_OWN_BYTES * len(passes)
                passes[-1] = partial(self._run_and_keep_nothing, passes[-1], allowed)
            replays = [self._recorder.capture(run) for run in passes]
        if work.settings() != settings:
            raise NotRecordable(
                "the loss assigns to an attribute, a buffer or a variable, which a graph would not "
                "repeat"
            )
        self._has_graphs = True
        return replays

    def _warm_up(self, work: Recordable) -> bool:
        """Run the passes eagerly, and return whether there was room for that beside the graphs."""
        # Compiled code would not run under the check. It is tried after the same pass without it.
        is_compiled = fast_paths.COMPILED.name in work.config.paths
        needs_check = work.config not in self._checked_configs and not is_compiled
        try:
            self._recorder.warm_up(work.warm_up)
            if needs_check:  # only now, since a first pass may send constants that it then keeps
                with graph_checks.RefusingHostValues():
                    self._recorder.warm_up(work.warm_up)
        except Exception as error:
            if memory.is_out_of_memory(error) and self._has_graphs:
                return False  # the capture has their pool to draw on
            raise
        self._checked_configs.add(work.config)
        return True

    def _run_and_keep_nothing(self, run: Callable[[], object], allowed_bytes: int) -> None:
        """Run a pass that has had no warm-up to fill its caches.

        A tensor that it left behind would lie in the pool, where the other graphs overwrite it.
        """
        run()
        if torch.cuda.memory_allocated(self._device) > allowed_bytes:
            raise torch.OutOfMemoryError("no room to warm a pass up beside the recorded graphs")
