"""A chain: the CUDA graphs of a step's losses for one shape, and what they record."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from halfstep.engine.step.attempt import DeviceResults
from halfstep.engine.step.buffers import BufferSnapshot
from halfstep.engine.step.device_update import must_skip
from halfstep.engine.step.fixed_pass import MAX_TERMS, FixedPass, Results, SumsOnDevice
from halfstep.engine.step.forward_backward import LossSums
from halfstep.engine.step.recording import Replay
from halfstep.engine.step.sharing import SharedResults
from halfstep.engine.step.trainable import total_norm
from halfstep.runtime import torch_compat
from halfstep.runtime.cuda.graph_inputs import Arena, GraphInputs

_MAX_NUMBERS = 5 + 2 * MAX_TERMS
"""The longest that ``DeviceResults.for_host`` can be."""


class ChainMemory:
    """All chains, with the memory that they share. They are dropped together."""

    def __init__(self, device: torch.device, member_count: int) -> None:
        self.arena = Arena(device)
        self.gradients: dict[Tensor, Tensor] = {}
        self.results = [Results(device, self.gradients) for _ in range(member_count)]
        example = SumsOnDevice.settings_of(LossSums(1, 1.0))
        self.settings = [GraphInputs(example, Arena(device), device) for _ in range(member_count)]
        self.numbers = torch.zeros(member_count, _MAX_NUMBERS, dtype=torch.float32, device=device)
        self.skips = torch.zeros(member_count, dtype=torch.float32, device=device)
        self.chains: dict[Hashable, Chain] = {}


@dataclass
class Link:
    """One loss's graph, and where it leaves its results."""

    work: FixedPass
    settings: GraphInputs
    replay: Replay
    gradients: dict[Tensor, Tensor]
    results: DeviceResults
    must_skip: Tensor
    """1 if this pass or an earlier one of the chain has failed or counted nothing, else 0."""

    def run(self, sums: LossSums) -> None:
        """Queue the graph, at the loss scale of ``sums``."""
        self.settings.fill(SumsOnDevice.settings_of(sums))
        self.replay()

    def set_gradients(self) -> None:
        """Give the parameters the buffers that the graph fills, as their gradients."""
        for parameter, gradient in self.gradients.items():
            parameter.grad = gradient


@dataclass
class Chain:
    """The graphs of all losses for one shape. They read the same inputs."""

    inputs: GraphInputs
    links: list[Link]
    numbers: Tensor
    """A row for each link, which begins with its results' ``for_host``."""


class RecordedSequence:
    """What a chain's graphs record: each loss's pass, and the numbers that decide its update."""

    def __init__(
        self,
        passes: Sequence[FixedPass],
        shared_results: SharedResults,
        recordings: ChainMemory,
        unused: set[Tensor],
    ) -> None:
        self._passes = passes
        self._shared_results = shared_results
        self._recordings = recordings
        self._unused = unused
        self._results: dict[int, DeviceResults] = {}

    def warm_up(self) -> None:
        """Run all passes, and leave no trace."""
        try:
            with self._passes[0].eager.undone():
                for place, work in enumerate(self._passes):
                    with self._shared_results.turn(place, work.config, is_recorded=True):
                        work.compute_and_discard()
        finally:
            self._shared_results.clear()

    def run(self, place: int) -> None:
        """Run one loss's pass, and store its results."""
        work = self._passes[place]
        snapshot = BufferSnapshot(torch_compat.all_modules(work.eager.model))
        with self._shared_results.turn(place, work.config, is_recorded=True):
            work.run()
        if place == len(self._passes) - 1:
            self._shared_results.clear()
        self._judge(place, snapshot)

    def link(self, place: int, replay: Replay) -> Link:
        """Return the link for a pass that has been recorded."""
        return Link(
            work=self._passes[place],
            settings=self._recordings.settings[place],
            replay=replay,
            gradients=self._gradients(place),
            results=self._results[place],
            must_skip=self._recordings.skips[place],
        )

    def _gradients(self, place: int) -> dict[Tensor, Tensor]:
        used = [p for p in self._passes[place].with_gradient if p not in self._unused]
        return {parameter: self._recordings.gradients[parameter] for parameter in used}

    @torch.no_grad()
    def _judge(self, place: int, snapshot: BufferSnapshot) -> None:
        """Compute what the runner would after the pass, so that the host need not launch it."""
        work = self._passes[place]
        total, count, divisor = work.results.sums.unbind()
        bad_buffers = snapshot.count_newly_non_finite()
        results = DeviceResults(
            total=total,
            count=count,
            divisor=divisor,
            loss_scale=1.0,
            norm=total_norm(list(self._gradients(place).values()), total.device),
            newly_bad_buffers=torch.zeros_like(total) if bad_buffers is None else bad_buffers,
            terms=[work.terms] if work.terms else [],
        )
        numbers = self._recordings.numbers[place]
        for_host = results.for_host
        numbers[: len(for_host)].copy_(for_host)
        self._results[place] = replace(results, norm=numbers[3], newly_bad_buffers=numbers[4])

        skips = self._recordings.skips
        own_skip = must_skip(results)
        skips[place].copy_(torch.maximum(own_skip, skips[place - 1]) if place else own_skip)
