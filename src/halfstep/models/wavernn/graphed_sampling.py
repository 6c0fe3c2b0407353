"""``FastLoop`` as CUDA graphs: each of a step's kernels is shorter than its launch."""

from collections.abc import Hashable
from functools import cache

import torch

from halfstep.models.wavernn.model import WaveRnn
from halfstep.models.wavernn.sampling import (
    CHUNK_STEPS,
    Chunk,
    FastLoop,
    Generated,
    State,
    initial_state,
)
from halfstep.runtime.cuda import graphs
from halfstep.runtime.cuda.capture import Recorder, kernel_settings
from halfstep.runtime.cuda.shapes import bucketed_size

_FOLD_MULTIPLE = 8
"""A graph's folds are rounded up, so that utterances of many lengths share it."""


def run(model: WaveRnn, chunk: Chunk, state: State) -> Generated:
    """Generate a chunk by a graph, which is recorded if there is none yet."""
    return _graphs_on(chunk.mels.device).graph_for(model, chunk).run(chunk, state)


class _Graph:
    """A whole chunk of ``folds`` folds, recorded on buffers of its own.

    The loop's weights are derived inside the graph, so it follows a model that is being trained.
    """

    def __init__(self, recorder: Recorder, model: WaveRnn, folds: int, like: Chunk) -> None:
        self._state = initial_state(model, folds)
        self._samples = self._state.sample.new_zeros(folds, CHUNK_STEPS)
        widths = [x.shape[2] for x in like]
        self._chunk = Chunk(*(self._samples.new_zeros(CHUNK_STEPS, folds, w) for w in widths))

        def work() -> None:
            samples, state = FastLoop(model, folds).run(self._chunk, self._state)
            self._samples.copy_(samples)
            for buffer, result in zip(self._state, state, strict=True):
                buffer.copy_(result)

        self._replay = recorder.record(work)

    def run(self, chunk: Chunk, state: State) -> Generated:
        """Generate a chunk. After a short one, which ends its folds, the state is of no use."""
        steps, folds, _ = chunk.mels.shape
        for buffer, x in zip(self._chunk, chunk, strict=True):
            buffer[:steps, :folds] = x
        for buffer, x in zip(self._state, state, strict=True):
            buffer[:folds] = x
        self._replay()
        next_state = State(*(buffer[:folds].clone() for buffer in self._state))
        return Generated(self._samples[:folds, :steps].clone(), next_state)


class _Graphs:
    """The graphs of the model that has last generated on a device, by their number of folds.

    There is one recorder for all models. PyTorch hands out its few streams in turn, and a graph
    that is destroyed may free the cuBLAS workspace of its stream, which others could be using.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recorder = Recorder(device)
        self._by_folds: dict[int, _Graph] = {}
        self._recorded_for: Hashable = None
        graphs.register(self)

    def release(self) -> bool:
        """Drop the graphs with their memory, and return whether there were any."""
        had_graphs = bool(self._by_folds)
        self._by_folds.clear()
        self._recorder.release()
        return had_graphs

    def graph_for(self, model: WaveRnn, chunk: Chunk) -> _Graph:
        """Look up the graph for this model and chunk, or else record it."""
        weights = [(p.data_ptr(), p.shape, p.dtype) for p in model.parameters()]
        conditions = (model.config.mode, tuple(weights), kernel_settings())
        if conditions != self._recorded_for:
            self.release()
            self._recorded_for = conditions
        folds = bucketed_size(chunk.mels.shape[1], _FOLD_MULTIPLE)
        if folds not in self._by_folds:
            self._by_folds[folds] = self._record(model, folds, chunk)
        return self._by_folds[folds]

    def _record(self, model: WaveRnn, folds: int, like: Chunk) -> _Graph:
        try:
            with (
                # A capture makes tensors for the random generator, which a training step writes to.
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(self._device.type, enabled=False),
            ):
                return _Graph(self._recorder, model, folds, like)
        except Exception:
            self.release()  # PyTorch cannot use a pool again after a failed capture
            raise


@cache
def _graphs_on(device: torch.device) -> _Graphs:
    return _Graphs(device)
