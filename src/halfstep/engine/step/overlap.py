"""Sending gradients while the backward pass that makes them is still running.

Hooks send each bucket as soon as it and all before it are complete. Whatever becomes of the pass,
``send_rest`` then sends the others, if need be as zeros. So every process makes the same calls, and
one that has failed, or has no micro-batch, strands nobody.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.engine.step.autograd_graph import leaves_of
from halfstep.engine.step.buckets import Bucket
from halfstep.engine.step.trainable import Trainable
from halfstep.runtime import joining, torch_compat
from halfstep.runtime.distributed import World


class SentBucket(NamedTuple):
    """A bucket whose sum over the processes is on its way into ``flat``."""

    bucket: Bucket
    flat: Tensor
    views: list[Tensor]
    work: "dist.Work"


@dataclass
class Overlap:
    """This process's part in the exchange of gradients during the first pass of one update."""

    world: World
    buckets: Sequence[Bucket]
    """In the order in which all processes send them."""
    trained: Sequence[Tensor]
    """The parameters that required a gradient when the step began."""
    is_on: bool
    """Whether the pass sends the buckets. It must be the same on all processes."""
    is_void: bool
    """Whether the buckets do not hold this process's gradient, so that it must object."""
    uses_hooks: bool
    """If not, this process sends all when its pass has ended, which the others need not know."""
    sent: list[SentBucket] = field(default_factory=list)
    arrivals: list[Tensor] = field(default_factory=list)
    """The parameters in the order in which a whole backward pass gave them their gradients."""
    came_too_late: bool = False
    """Whether a gradient has changed after its bucket had gone."""
    _to_total: Tensor | None = None
    _awaited: list[set[Tensor]] = field(default_factory=list)
    _taken: dict[Tensor, Tensor] = field(default_factory=dict)
    _norms: list[Tensor] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def needs_gradients_early(self) -> bool:
        """Whether to do without half-precision weights, whose gradients all come at the end.

        Inside one host, sending takes less time than those save.
        """
        return self.uses_hooks and joining.spans_hosts(self.world.size)

    def turn_off(self) -> None:
        """Leave this pass's gradient where it is. All processes must do so alike."""
        self.is_on = False
        self.uses_hooks = False

    def start_pass(self) -> None:
        """Take note that the runner starts the pass, perhaps for a second time."""
        if self.sent:
            self.is_void = True
        self._taken = {}

    @contextmanager
    def during_backward(self, loss: Tensor, divisor: Tensor, loss_scale: float) -> Iterator[None]:
        """Send buckets from within the last micro-batch's backward pass."""
        self._set_factor(divisor, loss_scale)
        sends = self.is_on and self.uses_hooks and not self.is_void
        # Without this walk, a layer that was dropped would hold up all buckets behind its own.
        expected = leaves_of([loss]) if sends else None
        self._awaited = []
        if expected is not None:
            self._awaited = [expected.intersection(bucket.parameters) for bucket in self.buckets]
        awaited_in = {p: awaited for awaited in self._awaited for p in awaited}
        arrivals = []

        def on_gradient(parameter: Tensor) -> None:
            with self._lock:  # autograd has a thread for each device
                arrivals.append(parameter)
                awaited_in.get(parameter, set()).discard(parameter)
                while len(self.sent) < len(self._awaited) and not self._awaited[len(self.sent)]:
                    self._send_next()

        with ExitStack() as hooks:
            for parameter in self.trained:
                if parameter.requires_grad and parameter.is_leaf:
                    hooks.callback(parameter.register_post_accumulate_grad_hook(on_gradient).remove)
            yield
        self.arrivals = arrivals
        # That happens if a custom autograd function runs a backward pass of its own.
        if sends and any(p.grad is not None for sent in self.sent for p in sent.bucket.parameters):
            self.came_too_late = True
            self.is_void = True
        self._give_back()

    def finish_pass(self, trainable: Trainable, divisor: Tensor, loss_scale: float) -> Tensor:
        """Send the rest of a completed pass's gradient, and return the norm that it had."""
        self._set_factor(divisor, loss_scale)
        while not self.is_void and len(self.sent) < len(self.buckets):
            self._send_next()
        for sent in self.sent:
            self._take(sent)
        norms = [trainable.gradient_norm(), *self._norms]  # the first is of what has stayed
        self._give_back()
        norm: Tensor = torch.linalg.vector_norm(torch.stack([n.to(norms[0]) for n in norms]))
        return norm

    def send_rest(self) -> None:
        """Send zeros in place of the buckets that the pass has not sent."""
        self._taken = {}
        while self.is_on and len(self.sent) < len(self.buckets):
            bucket = self.buckets[len(self.sent)]
            for parameter in bucket.parameters:
                parameter.grad = None  # to make room
            if self.is_void:
                self._start(bucket, bucket.zeros(), [])
            else:
                self._start(bucket, *bucket.pack())

    def wait(self) -> None:
        """Wait for all sums."""
        for sent in self.sent:
            self.world.finish_sum(sent.flat, sent.work)

    def _set_factor(self, divisor: Tensor, loss_scale: float) -> None:
        """Find ``1 / Attempt.factor`` to the bit, without waiting for the device.

        That makes it the gradient of the summed loss, for which no count need be known yet.
        """
        wide = divisor.double()
        self._to_total = (torch.full_like(wide, loss_scale) / wide).reciprocal()

    def _send_next(self) -> None:
        assert self._to_total is not None
        bucket = self.buckets[len(self.sent)]
        with torch_compat.without_operator_hooks(), torch.no_grad():
            flat, views = bucket.pack()
            self._norms.append(torch.linalg.vector_norm(flat))
            flat.mul_(self._to_total.to(flat.device))
            self._start(bucket, flat, views)
        self._take(self.sent[-1])

    def _take(self, sent: SentBucket) -> None:
        """Leave no ``.grad`` for now, so that nothing reads or writes a sum that is on its way."""
        for parameter, view in zip(sent.bucket.parameters, sent.views, strict=True):
            if parameter.grad is not None:
                self._taken[parameter] = view
                parameter.grad = None

    def _start(self, bucket: Bucket, flat: Tensor, views: list[Tensor]) -> None:
        self.sent.append(SentBucket(bucket, flat, views, self.world.start_sum(flat)))  # COLLECTIVE

    def _give_back(self) -> None:
        for parameter, view in self._taken.items():
            parameter.grad = view
        self._taken = {}
