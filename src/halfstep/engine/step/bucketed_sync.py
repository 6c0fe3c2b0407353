"""The gradient sync of several processes, which overlaps with the backward pass where it can.

Sent during the pass or after it, the buckets hold the same numbers. So no result depends on which
it was. Collective calls are marked as in ``transaction.py``.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from halfstep.engine.step.buckets import Bucket, in_order_of_arrival, make_buckets
from halfstep.engine.step.gradient_sync import ScaledGradient, finish_on_all, sum_after_the_pass
from halfstep.engine.step.overlap import Overlap, SentBucket
from halfstep.engine.step.trainable import Trainable
from halfstep.runtime import torch_compat
from halfstep.runtime.distributed import MAX_BUCKETS_IN_FLIGHT, World


@dataclass
class _Layout:
    """The buckets of one optimizer. They change only by agreement among the processes."""

    buckets: list[Bucket] = field(default_factory=list)
    members: set[Tensor] = field(default_factory=set)
    own_ids: list[int] | None = None
    """The parameters that were trained on this process when the buckets were agreed."""
    needs_agreement: bool = True
    is_settled: bool = False
    """Whether the buckets are likely to fit the next step too."""
    uses_hooks: bool = True

    def fits(self, trained: Sequence[Tensor]) -> bool:
        is_same = self.own_ids == [id(parameter) for parameter in trained]
        return is_same and all(bucket.still_fits() for bucket in self.buckets)


class BucketedSync:
    """Sums gradients in fixed buckets: during a step's first pass, or else after the vote."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._layouts: dict[int, _Layout] = {}
        self._layout = _Layout()
        self._overlap: Overlap | None = None

    def begin(self, trainable: Trainable) -> Overlap:
        """Return what the first pass sends its gradients through."""
        layout = self._layouts.setdefault(id(trainable), _Layout())
        trained = [parameter for parameter in trainable.parameters() if parameter.requires_grad]
        self._layout = layout
        self._overlap = Overlap(
            self._world,
            layout.buckets,
            trained,
            is_on=layout.is_settled and not layout.needs_agreement,
            is_void=not layout.needs_agreement and not layout.fits(trained),
            uses_hooks=layout.uses_hooks,
        )
        return self._overlap

    def finish(
        self, trainable: Trainable, local: ScaledGradient, is_used: Sequence[bool]
    ) -> ScaledGradient:
        """Leave the gradient of the summed loss in ``.grad``, and share rank 0's buffers."""
        overlap = self._overlap
        layout = self._layout
        assert overlap is not None
        pairs = zip(trainable.parameters(), is_used, strict=True)
        used = dict.fromkeys(parameter for parameter, is_in_use in pairs if is_in_use)
        if layout.needs_agreement:
            self._agree(trainable, overlap)  # COLLECTIVE
        else:
            layout.is_settled = True

        if overlap.sent:
            overlap.wait()
            for sent in overlap.sent:
                for parameter, view in zip(sent.bucket.parameters, sent.views, strict=True):
                    parameter.grad = view if parameter in used else None
        else:
            self._sum_now(used, local.to_total)  # COLLECTIVE
        self._overlap = None
        # These have been unfrozen during the pass.
        others = [parameter for parameter in used if parameter not in layout.members]
        sum_after_the_pass(self._world, others, local.to_total)  # COLLECTIVE if there are any.
        return finish_on_all(self._world, trainable, factor=1 / local.total_count)  # COLLECTIVE

    def abort(self) -> None:
        """Let the buckets that have gone arrive, and discard them."""
        overlap = self._overlap
        if overlap is None:
            return
        overlap.wait()
        overlap.sent.clear()
        self._layout.needs_agreement = True  # the objection may have been that they do not fit
        if overlap.came_too_late:
            self._layout.uses_hooks = False

    def _agree(self, trainable: Trainable, overlap: Overlap) -> None:
        """Make buckets for what any process trains, in the order of the fullest backward pass."""
        layout = self._layout
        parameters = trainable.parameters()
        places = {parameter: place for place, parameter in enumerate(parameters)}
        own = [places[parameter] for parameter in overlap.trained]
        has_changed = layout.own_ids is not None and not layout.fits(overlap.trained)
        own_order = [places[parameter] for parameter in overlap.arrivals]
        by_rank = self._world.all_gather((own, own_order, has_changed))  # COLLECTIVE
        trained_by_rank, orders, changes = zip(*by_rank, strict=True)

        order = max(orders, key=len)
        if order or layout.own_ids is None or any(changes):
            trained = [parameters[place] for place in sorted(set().union(*trained_by_rank))]
            arrived_at = {parameters[place]: time for time, place in enumerate(order)}
            layout.buckets = in_order_of_arrival(make_buckets(trainable, trained), arrived_at)
            layout.members = set(trained)
        layout.own_ids = [id(parameter) for parameter in overlap.trained]
        layout.needs_agreement = False
        # A program that freezes other layers in each step would otherwise replay each step.
        layout.is_settled = not any(changes)

    @torch.no_grad()
    def _sum_now(self, used: dict[Tensor, None], to_total: float) -> None:
        """Send a few buckets at a time and copy back, as a CUDA graph keeps its own gradients."""
        in_flight: deque[SentBucket] = deque()
        for bucket in self._layout.buckets:
            if not any(parameter in used for parameter in bucket.parameters):
                continue
            flat, views = bucket.pack()
            flat.mul_(to_total)
            in_flight.append(SentBucket(bucket, flat, views, self._world.start_sum(flat)))
            if len(in_flight) > MAX_BUCKETS_IN_FLIGHT:
                self._unpack(in_flight.popleft(), used)
        for sent in in_flight:
            self._unpack(sent, used)

    def _unpack(self, sent: SentBucket, used: dict[Tensor, None]) -> None:
        self._world.finish_sum(sent.flat, sent.work)
        gradients = []
        sums = []
        for parameter, view in zip(sent.bucket.parameters, sent.views, strict=True):
            if parameter in used:
                if parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter)
                gradients.append(parameter.grad)
                sums.append(view)
        torch_compat.foreach_copy_(gradients, sums)
