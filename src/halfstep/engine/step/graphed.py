"""A micro-batch's whole forward and backward pass as one CUDA graph, for each fixed shape.

A graph records ``EagerForwardBackward.compute``, so a seed gives the same bits whether a pass
is recorded, replayed or run eagerly. A run therefore does not depend on which graphs exist, and all
of them can be dropped at any time.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from halfstep.engine.step import graph_checks
from halfstep.engine.step.fixed_pass import FixedPass, Results, SumsOnDevice
from halfstep.engine.step.forward_backward import EagerForwardBackward, LossSums
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.recording import MAX_GRAPHS, PassRecorder, Recordable, Replay
from halfstep.engine.step.trainable import Trainable
from halfstep.runtime import torch_compat
from halfstep.runtime.cuda import graphs
from halfstep.runtime.cuda.graph_inputs import Arena, GraphInputs, signature
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.system import memory
from halfstep.runtime.timers import GRAPH_PHASE, PhaseTimer


@dataclass(frozen=True)
class _Graph:
    """A pass, and the call that launches all of its kernels."""

    work: FixedPass
    inputs: GraphInputs
    replay: Replay


class _Recordings:
    """All graphs of a runner, with the memory that they share. They are dropped together."""

    def __init__(self, device: torch.device) -> None:
        self.arena = Arena(device)
        self.results = Results(device, gradients={})
        self.graphs: dict[Hashable, _Graph] = {}


class GraphedForwardBackward:
    """Replays the graph of each micro-batch's shape, which it records when the shape is new."""

    def __init__(self, eager: EagerForwardBackward, trainable: Trainable) -> None:
        self._eager = eager
        self._trainable = trainable
        self._device = trainable.device
        self._recorder = PassRecorder(self._device)
        self._recordings: _Recordings | None = None
        graphs.register(self)

    @property
    def returns_sums(self) -> bool | None:
        """Whether the loss is a ``Loss``. ``None`` until that is known."""
        return self._eager.returns_sums

    def release(self) -> bool:
        """Drop the graphs with their memory, and return whether there were any."""
        self._recordings = None
        return self._recorder.release()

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
            graph.inputs.fill(inputs)
            graph.replay()

        # The device is busy from here on, so the host's time costs nothing.
        graph.work.hand_over(sums)
        unused = prepared.unused_parameters()
        for parameter in graph.work.with_gradient:
            if parameter not in unused:
                parameter.grad = results.gradients[parameter]

    def _graph_for(self, inputs: Any, config: PassConfig, sums: LossSums) -> _Graph:
        """Look up the graph for these inputs and for the model as it is, or else record it."""
        self._recorder.count_pass()
        config = config.as_recorded()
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
            buffers = GraphInputs(inputs, recordings.arena, self._device)
            buffers.fill(inputs)
            work = self._make_pass(buffers, config, accumulates, recordings.results)
            if self._recorder.should_stop():
                return _Graph(work, buffers, replay=work.run)
            recordable = Recordable(config, [work.run], work.warm_up, self._settings)
            [replay] = self._recorder.record(recordable)
        except Exception as error:
            if not memory.is_out_of_memory(error):  # the runner sees to that
                self.release()  # PyTorch cannot use a pool again after a failed capture
            raise
        graph = _Graph(work, buffers, replay)
        recordings.graphs[kind, self._settings()] = graph
        return graph

    def _settings(self) -> Hashable:
        of_model = graph_checks.model_settings(self._eager.model, self._trainable.parameters())
        return of_model, graph_checks.loss_settings(self._eager.loss_fn)

    def _make_pass(
        self, inputs: GraphInputs, config: PassConfig, accumulates: bool, results: Results
    ) -> FixedPass:
        parameters = self._trainable.parameters()
        results.make_room_for(parameters)
        batch, settings = inputs.tree
        return FixedPass(
            eager=self._eager,
            parameters=parameters,
            config=config,
            batch=batch,
            settings=settings,
            half_weights=self._eager.half_weights_for(batch, config),
            results=results,
            accumulates=accumulates,
        )
