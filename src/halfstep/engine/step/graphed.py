"""A micro-batch's whole forward and backward pass as one CUDA graph, for each fixed shape.

A graph records ``EagerForwardBackward.compute``, so a seed gives the same bits whether a pass
is recorded, replayed or run eagerly. A run therefore does not depend on which graphs exist, and all
of them can be dropped at any time.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from halfstep.engine.step import graph_checks
from halfstep.engine.step.fixed_pass import FixedPass, Results, SumsOnDevice
from halfstep.engine.step.forward_backward import EagerForwardBackward, LossSums
from halfstep.engine.step.graph_checks import NotRecordable
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.trainable import Trainable
from halfstep.runtime import fast_paths, torch_compat
from halfstep.runtime.cuda import graphs
from halfstep.runtime.cuda.capture import Recorder
from halfstep.runtime.cuda.graph_inputs import Arena, GraphInputs, signature
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.system import memory
from halfstep.runtime.system.console import warn
from halfstep.runtime.timers import GRAPH_PHASE, PhaseTimer

MAX_GRAPHS = 256
"""With this many, all are dropped. Most are then for settings that the model has left behind."""

MAX_RECORDINGS_IN_VAIN = 128
"""After this many recordings, new shapes run eagerly if most passes have needed a recording."""

_CAPTURE_OWN_BYTES = 1024
"""What PyTorch may allocate for the random generator in a capture."""


@dataclass(frozen=True)
class _Graph:
    """A pass, and the call that launches all of its kernels."""

    work: FixedPass
    replay: Callable[[], object]


class _Recordings:
    """All graphs of a runner, with the memory that they share. They are dropped together."""

    def __init__(self, device: torch.device) -> None:
        self.arena = Arena(device)
        self.results = Results(device)
        self.graphs: dict[Hashable, _Graph] = {}


class GraphedForwardBackward:
    """Replays the graph of each micro-batch's shape, which it records when the shape is new."""

    def __init__(self, eager: EagerForwardBackward, trainable: Trainable) -> None:
        self._eager = eager
        self._trainable = trainable
        self._device = trainable.device
        self._recorder = Recorder(self._device)
        self._recordings: _Recordings | None = None
        self._checked_configs: set[PassConfig] = set()
        self._pass_count = 0
        self._recording_count = 0
        self._has_stopped_recording = False
        graphs.register(self)

    @property
    def returns_sums(self) -> bool | None:
        """Whether the loss is a ``Loss``. ``None`` until that is known."""
        return self._eager.returns_sums

    def release(self) -> bool:
        """Drop the graphs with their memory, and return whether there were any."""
        had_graphs = self._recordings is not None and bool(self._recordings.graphs)
        self._recordings = None
        self._recorder.release()
        return had_graphs

    def __call__(self, batch: Any, config: PassConfig, sums: LossSums, timer: PhaseTimer) -> None:
        has_fixed_shapes = self._eager.has_fixed_shapes  # asking for either path offers it
        if not (GRAPHS.is_on and has_fixed_shapes):
            self._eager(batch, config, sums, timer)
            return

        with timer.device("transfer"):
            prepared = self._eager.prepare(batch)
        with timer.device(GRAPH_PHASE):
            inputs = (prepared.inputs, SumsOnDevice.settings_of(sums))
            graph = self._graph_for(inputs, config, sums)
            results = graph.work.results
            if graph.work.accumulates and not sums.is_started and results.gradients:
                torch_compat.foreach_zero_(list(results.gradients.values()))
            graph.work.inputs.fill(inputs)
            graph.replay()

        # The device is busy from here on, so the host's time costs nothing.
        sums.total, sums.count, sums.divisor = results.sums.unbind()
        sums.is_started = True
        terms = graph.work.terms
        if terms:
            numbers = terms.numbers.clone() if graph.work.accumulates else terms.numbers
            sums.terms.append(terms._replace(numbers=numbers))
        unused = prepared.unused_parameters()
        for parameter in graph.work.with_gradient:
            if parameter not in unused:
                parameter.grad = results.gradients[parameter]

    def _graph_for(self, inputs: Any, config: PassConfig, sums: LossSums) -> _Graph:
        """Look up the graph for these inputs and for the model as it is, or else record it."""
        self._pass_count += 1
        # The loss scale is an input, and how a batch was split shows in its shapes.
        config = replace(config, scale=1.0, max_elements=None)
        accumulates = sums.micro_batch_count > 1
        kind = (config, accumulates, signature(inputs))
        if self._recordings is None:
            self._recordings = _Recordings(self._device)
        graph = self._recordings.graphs.get((kind, self._settings()))
        if graph is not None:
            return graph

        if len(self._recordings.graphs) >= MAX_GRAPHS and not sums.is_started:
            self.release()
            self._recordings = _Recordings(self._device)
        recordings = self._recordings
        try:
            work = self._make_pass(inputs, config, accumulates, recordings)
            if self._should_stop_recording():
                return _Graph(work, replay=work.run)
            graph = self._record(work, recordings)
        except Exception as error:
            if not memory.is_out_of_memory(error):  # the runner sees to that
                self.release()  # PyTorch cannot use a pool again after a failed capture
            raise
        recordings.graphs[kind, self._settings()] = graph
        return graph

    def _settings(self) -> Hashable:
        of_model = graph_checks.model_settings(self._eager.model, self._trainable.parameters())
        return of_model, graph_checks.loss_settings(self._eager.loss_fn)

    def _make_pass(
        self, inputs: Any, config: PassConfig, accumulates: bool, recordings: _Recordings
    ) -> FixedPass:
        parameters = self._trainable.parameters()
        recordings.results.make_room_for(parameters)
        buffers = GraphInputs(inputs, recordings.arena, self._device)
        buffers.fill(inputs)
        batch, _ = buffers.tree
        half_weights = self._eager.half_weights_for(batch, config)
        return FixedPass(
            self._eager, parameters, config, buffers, half_weights, recordings.results, accumulates
        )

    def _should_stop_recording(self) -> bool:
        is_in_vain = self._recording_count >= max(MAX_RECORDINGS_IN_VAIN, self._pass_count / 2)
        if is_in_vain and not self._has_stopped_recording:
            self._has_stopped_recording = True
            warn(
                f"{self._recording_count} of {self._pass_count} passes needed a new CUDA graph, so "
                "no more are recorded. The batches have too many shapes, a setting of the model or "
                "the loss changes at each step, or memory is short."
            )
        return self._has_stopped_recording

    def _record(self, work: FixedPass, recordings: _Recordings) -> _Graph:
        """Warm a pass up and capture it. That changes neither the model nor the generators."""
        self._recording_count += 1
        with graph_checks.refusing_host_randomness(self._device):
            is_warm = self._warm_up(work, recordings)
            if self._device.type == "cuda":
                torch.cuda.empty_cache()  # the allocator cannot free its cache during a capture
            settings = self._settings()
            capture = work.run if is_warm else partial(self._run_and_keep_nothing, work)
            replay = self._recorder.capture(capture)
        if self._settings() != settings:
            raise NotRecordable(
                "the loss assigns to an attribute, a buffer or a variable, which a graph would not "
                "repeat"
            )
        return _Graph(work, replay)

    def _warm_up(self, work: FixedPass, recordings: _Recordings) -> bool:
        """Run the pass eagerly, and return whether there was room for that beside the graphs."""
        # Compiled code would not run under the check. It is tried after the same pass without it.
        is_compiled = fast_paths.COMPILED.name in work.config.paths
        needs_check = work.config not in self._checked_configs and not is_compiled
        try:
            self._recorder.warm_up(work.warm_up)
            if needs_check:  # only now, since a first pass may send constants that it then keeps
                with graph_checks.RefusingHostValues():
                    self._recorder.warm_up(work.warm_up)
        except Exception as error:
            if memory.is_out_of_memory(error) and recordings.graphs:
                return False  # the capture has their pool to draw on
            raise
        self._checked_configs.add(work.config)
        return True

    def _run_and_keep_nothing(self, work: FixedPass) -> None:
        """Run a pass that has had no warm-up to fill its caches.

        A tensor that it left behind would lie in the pool, where the other graphs overwrite it.
        """
        allocated = torch.cuda.memory_allocated(self._device)
        work.run()
        if torch.cuda.memory_allocated(self._device) > allocated + _CAPTURE_OWN_BYTES:
            raise torch.OutOfMemoryError("no room to warm a pass up beside the recorded graphs")
