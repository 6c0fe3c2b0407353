"""A micro-batch's whole forward and backward pass as one CUDA graph, for each fixed shape.

A graph records ``EagerForwardBackward.compute``, so a seed gives the same bits whether a pass
is recorded, replayed or run eagerly. A run therefore does not depend on which graphs exist, and all
of them can be dropped at any time.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.engine.step import graph_checks
from halfstep.engine.step.forward_backward import EagerForwardBackward, LossSums
from halfstep.engine.step.graph_checks import NotRecordable
from halfstep.engine.step.half_weights import HalfWeights
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.trainable import Trainable
from halfstep.runtime import fast_paths, seeding, torch_compat
from halfstep.runtime.cuda import graphs
from halfstep.runtime.cuda.capture import Recorder
from halfstep.runtime.cuda.graph_inputs import Arena, GraphInputs, signature
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.cuda.transfer import copy_together
from halfstep.runtime.system import memory
from halfstep.runtime.system.console import warn
from halfstep.runtime.timers import GRAPH_PHASE, PhaseTimer

MAX_GRAPHS = 256
"""With this many, all are dropped. Most are then for settings that the model has left behind."""

MAX_RECORDINGS_IN_VAIN = 128
"""After this many recordings, new shapes run eagerly if most passes have needed a recording."""

_CAPTURE_OWN_BYTES = 1024
"""What PyTorch may allocate for the random generator in a capture."""


class _SumsOnDevice(LossSums):
    """``LossSums`` for a graph: it reads its settings from a tensor, and adds to one in place."""

    def __init__(self, settings: Tensor, sums: Tensor) -> None:
        """Take the tensor that ``settings_of`` makes, and one of total, count and divisor."""
        self.loss_scale, self._micro_batch_count, self._is_started = settings.unbind()
        self._sums = sums

    @staticmethod
    def settings_of(sums: LossSums) -> Tensor:
        """Return what a graph must know of the accumulation, as one of its inputs."""
        settings = [sums.loss_scale, sums.micro_batch_count, sums.is_started]
        return torch.tensor(settings, dtype=torch.float32, device="cpu")

    def divisor_for(self, count: Tensor) -> Tensor:
        """Return the divisor that the first micro-batch has fixed, or fix it."""
        own_divisor = torch.where(count > 0, count, 1) * self._micro_batch_count
        zero = torch.zeros_like(count)
        at_the_start = torch.stack([zero, zero, own_divisor])
        self._sums.copy_(torch.where(self._is_started > 0, self._sums, at_the_start))
        return self._sums[2].to(count.dtype, copy=True)

    def add(self, total: Tensor, count: Tensor) -> None:
        """Add one micro-batch's loss and count."""
        self._sums[:2].add_(torch.stack([total.detach(), count]))


class _Results:
    """The memory in which all graphs leave their results."""

    def __init__(self, device: torch.device) -> None:
        self.sums = torch.zeros(3, dtype=torch.float32, device=device)
        self.gradients: dict[Tensor, Tensor] = {}

    def make_room_for(self, parameters: list[Tensor]) -> None:
        """Allocate a gradient buffer for each trained parameter that has none."""
        for parameter in parameters:
            if parameter.requires_grad and parameter not in self.gradients:
                self.gradients[parameter] = torch.zeros_like(parameter)


@dataclass
class _Pass:
    """One shape's pass, from fixed input buffers to the fixed buffers of the results."""

    eager: EagerForwardBackward
    parameters: list[Tensor]
    config: PassConfig
    inputs: GraphInputs
    half_weights: HalfWeights | None
    results: _Results
    accumulates: bool
    """Whether it adds to the gradient buffers, as one of several micro-batches must."""
    with_gradient: list[Tensor] = field(default_factory=list)
    """The parameters that it gives a gradient, once it has run."""

    def warm_up(self) -> None:
        """Run the same kernels, and leave no trace."""
        with self.eager.undone(), self._without_gradients():
            self._compute(self.results.sums.clone(), gradient_buffers={})

    def run(self) -> None:
        """Run forward and backward, and store the results."""
        buffers = self.results.gradients
        with self._without_gradients():
            self._compute(self.results.sums, {} if self.accumulates else buffers)
            gradients = {p: p.grad for p in self.parameters if p.grad is not None}
        if any(gradient.is_sparse for gradient in gradients.values()):
            raise NotRecordable("the model has sparse gradients")
        self.with_gradient = list(gradients)

        if self.accumulates and gradients:
            torch_compat.foreach_add_([buffers[p] for p in gradients], list(gradients.values()))
            return
        # Those of the half-precision weights have been widened straight into their buffers.
        elsewhere = [p for p, gradient in gradients.items() if not gradient.is_set_to(buffers[p])]
        copy_together([buffers[p] for p in elsewhere], [gradients[p] for p in elsewhere])

    def _compute(self, sums: Tensor, gradient_buffers: dict[Tensor, Tensor]) -> None:
        batch, settings = self.inputs.tree
        self.eager.compute(
            batch,
            self.config,
            _SumsOnDevice(settings, sums),
            PhaseTimer(seeding.CPU),  # which puts no events into the graph
            self.half_weights,
            gradient_buffers,
        )

    @contextmanager
    def _without_gradients(self) -> Iterator[None]:
        """Set the gradients of earlier micro-batches aside, so that autograd starts afresh."""
        parameters = [*self.parameters, *self.eager.model.parameters()]
        earlier = {parameter: parameter.grad for parameter in parameters}
        for parameter in earlier:
            parameter.grad = None
        _detach_kept_results(self.eager.model)
        try:
            yield
        finally:
            _detach_kept_results(self.eager.model)
            for parameter, gradient in earlier.items():
                parameter.grad = gradient


def _detach_kept_results(model: nn.Module) -> None:
    """Cut the history of results that modules keep, as ``nn.utils.weight_norm`` does its weight.

    It would hold the parameters' gradients to the stream of that pass, which a capture cannot use.
    """
    for module in model.modules():
        attributes = vars(module)
        for name, value in attributes.items():
            if isinstance(value, Tensor) and value.grad_fn is not None:
                attributes[name] = value.detach().requires_grad_()


@dataclass(frozen=True)
class _Graph:
    """A pass, and the call that launches all of its kernels."""

    work: _Pass
    replay: Callable[[], object]


class _Recordings:
    """All graphs of a runner, with the memory that they share. They are dropped together."""

    def __init__(self, device: torch.device) -> None:
        self.arena = Arena(device)
        self.results = _Results(device)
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
            inputs = (prepared.inputs, _SumsOnDevice.settings_of(sums))
            graph = self._graph_for(inputs, config, sums)
            results = graph.work.results
            if graph.work.accumulates and not sums.is_started and results.gradients:
                torch_compat.foreach_zero_(list(results.gradients.values()))
            graph.work.inputs.fill(inputs)
            graph.replay()

        # The device is busy from here on, so the host's time costs nothing.
        sums.total, sums.count, sums.divisor = results.sums.unbind()
        sums.is_started = True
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
    ) -> _Pass:
        parameters = self._trainable.parameters()
        recordings.results.make_room_for(parameters)
        buffers = GraphInputs(inputs, recordings.arena, self._device)
        buffers.fill(inputs)
        batch, _ = buffers.tree
        half_weights = self._eager.half_weights_for(batch, config)
        return _Pass(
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

    def _record(self, work: _Pass, recordings: _Recordings) -> _Graph:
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

    def _warm_up(self, work: _Pass, recordings: _Recordings) -> bool:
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

    def _run_and_keep_nothing(self, work: _Pass) -> None:
        """Run a pass that has had no warm-up to fill its caches.

        A tensor that it left behind would lie in the pool, where the other graphs overwrite it.
        """
        allocated = torch.cuda.memory_allocated(self._device)
        work.run()
        if torch.cuda.memory_allocated(self._device) > allocated + _CAPTURE_OWN_BYTES:
            raise torch.OutOfMemoryError("no room to warm a pass up beside the recorded graphs")
