"""The passes of a step's several losses as linked CUDA graphs, one for each loss.

A GAN's generator runs in the discriminator's graph, and its backward pass in the next graph, which
reads the activations that the first has left in their pool. So the graphs of one shape are recorded
together, and each is replayed only straight after the one before it. They give the bits of the
eager passes.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from halfstep.engine.step import graph_checks
from halfstep.engine.step.chain import Chain, ChainMemory, RecordedSequence
from halfstep.engine.step.fixed_pass import FixedPass
from halfstep.engine.step.forward_backward import EagerForwardBackward, LossSums
from halfstep.engine.step.graph_checks import NotRecordable
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.recording import MAX_GRAPHS, PassRecorder, Recordable
from halfstep.engine.step.sharing import SharedResults
from halfstep.engine.step.trainable import Trainable
from halfstep.runtime.cuda import graphs
from halfstep.runtime.cuda.fixed_shapes import FixedBatch
from halfstep.runtime.cuda.graph_inputs import GraphInputs, signature
from halfstep.runtime.system import memory
from halfstep.runtime.timers import GRAPH_PHASE, PhaseTimer


class Member(NamedTuple):
    """One loss of the step, with the parameters that it trains."""

    eager: EagerForwardBackward
    trainable: Trainable


class _InProgress(NamedTuple):
    """A chain that has been replayed up to a link."""

    chain: Chain
    next_place: int
    conditions: Hashable


class LinkedGraphs:
    """Replays the chain of each batch's shape, which it records when the shape is new."""

    def __init__(self, members: Sequence[Member], shared_results: SharedResults) -> None:
        self._members = members
        self._shared_results = shared_results
        self._first = members[0].eager
        self._device = members[0].trainable.device
        self._recorder = PassRecorder(self._device)
        self._recordings: ChainMemory | None = None
        self._in_progress: _InProgress | None = None
        self.has_begun = False
        """Whether the first loss's last pass was a graph. No later loss can then run eagerly."""
        graphs.register(self)

    def release(self) -> bool:
        """Drop the graphs with their memory, and return whether there were any."""
        self._recordings = None
        self._in_progress = None
        return self._recorder.release()

    def end_chain(self) -> None:
        """Forget the chain in progress."""
        self._in_progress = None
        self.has_begun = False

    def run(
        self, place: int, batch: Any, config: PassConfig, sums: LossSums, timer: PhaseTimer
    ) -> bool:
        """Run a loss's pass as ``ForwardBackward`` does, or return False if it is to be eager."""
        if place == 0:
            self._begin(batch, config, sums, timer)
        if not self.has_begun:
            return False

        in_progress = self._in_progress
        self._in_progress = None
        if in_progress is None or in_progress.next_place != place:
            raise NotRecordable("the activations of the earlier loss's graph are gone")
        if place > 0 and in_progress.conditions != self._conditions(config):
            raise NotRecordable("the model or a loss has changed between two passes of a step")

        link = in_progress.chain.links[place]
        with timer.device(GRAPH_PHASE):
            link.run(sums)
        self._in_progress = in_progress._replace(next_place=place + 1)
        link.set_gradients()
        link.work.hand_over(sums)
        return True

    def recorded_chain(self, batch: Any, config: PassConfig, timer: PhaseTimer) -> Chain | None:
        """Return the batch's chain with its inputs filled, or ``None`` if it is not recorded."""
        if self._recordings is None or not self._can_replay(LossSums(1, 1.0)):
            return None
        with timer.device("transfer"):
            prepared = self._first.prepare(batch)
            chain = self._recordings.chains.get((_shape_of(prepared), self._conditions(config)))
            if chain is not None:
                self._recorder.count_pass()
                chain.inputs.fill(prepared.inputs)
        return chain

    def _can_replay(self, sums: LossSums) -> bool:
        """Return whether the step can use a chain. Accumulation runs the losses out of turn."""
        has_fixed_shapes = self._first.has_fixed_shapes  # asking for either path offers it
        return graphs.GRAPHS.is_on and has_fixed_shapes and sums.micro_batch_count == 1

    def _begin(self, batch: Any, config: PassConfig, sums: LossSums, timer: PhaseTimer) -> None:
        """Find or record the batch's chain and fill its inputs, unless the step is to be eager."""
        self.end_chain()
        if not self._can_replay(sums):
            return
        self._recorder.count_pass()
        with graph_checks.refusing_draws_for_each_loss(self._device), timer.device("transfer"):
            prepared = self._first.prepare(batch)
        conditions = self._conditions(config)
        chains = self._recordings.chains if self._recordings else {}
        chain = chains.get((_shape_of(prepared), conditions))
        if chain is None:
            if self._recorder.should_stop():
                return
            with timer.device(GRAPH_PHASE):
                chain = self._add_chain(prepared, config)
            conditions = self._conditions(config)
        chain.inputs.fill(prepared.inputs)
        self._in_progress = _InProgress(chain, 0, conditions)
        self.has_begun = True

    def _conditions(self, config: PassConfig) -> Hashable:
        """Return all that a chain depends on but its batch."""
        parameters = [p for member in self._members for p in member.trainable.parameters()]
        of_model = graph_checks.model_settings(self._first.model, parameters)
        of_losses = [graph_checks.loss_settings(member.eager.loss_fn) for member in self._members]
        return config.as_recorded(), of_model, tuple(of_losses)

    def _add_chain(self, prepared: FixedBatch, config: PassConfig) -> Chain:
        member_count = len(self._members)
        if self._recordings and len(self._recordings.chains) * member_count >= MAX_GRAPHS:
            self.release()
        if self._recordings is None:
            self._recordings = ChainMemory(self._device, member_count)
        recordings = self._recordings
        try:
            chain = self._record(prepared, config.as_recorded(), recordings)
        except Exception as error:
            if not memory.is_out_of_memory(error):  # the runner sees to that
                self.release()  # PyTorch cannot use a pool again after a failed capture
            raise
        finally:
            self._shared_results.clear()
        recordings.chains[_shape_of(prepared), self._conditions(config)] = chain
        return chain

    def _record(self, prepared: FixedBatch, config: PassConfig, recordings: ChainMemory) -> Chain:
        inputs = GraphInputs(prepared.inputs, recordings.arena, self._device)
        inputs.fill(prepared.inputs)
        passes = [
            self._make_pass(place, inputs.tree, config, recordings)
            for place in range(len(self._members))
        ]
        self._shared_results.clear()
        sequence = RecordedSequence(
            passes, self._shared_results, recordings, prepared.unused_parameters()
        )
        runs = [partial(sequence.run, place) for place in range(len(passes))]
        conditions = partial(self._conditions, config)
        replays = self._recorder.record(Recordable(config, runs, sequence.warm_up, conditions))
        links = [sequence.link(place, replay) for place, replay in enumerate(replays)]
        return Chain(inputs, links, recordings.numbers)

    def _make_pass(
        self, place: int, batch: Any, config: PassConfig, recordings: ChainMemory
    ) -> FixedPass:
        eager, trainable = self._members[place]
        results = recordings.results[place]
        results.make_room_for(trainable.parameters())
        with self._shared_results.turn(place, config, is_recorded=False):
            half_weights = eager.half_weights_for(batch, config)
        return FixedPass(
            eager=eager,
            parameters=trainable.parameters(),
            config=config,
            batch=batch,
            settings=recordings.settings[place].tree,
            half_weights=half_weights,
            results=results,
            accumulates=False,
            shares_batch=True,
        )


def _shape_of(prepared: FixedBatch) -> Hashable:
    return signature(prepared.inputs), frozenset(map(id, prepared.unused_parameters()))
