"""Finding the fewest, innermost modules that must be pinned to fp32 for a step to be finite.

A pinned module runs with autocast off, while the rest of the model stays in mixed precision.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from halfstep.engine.autotune.gradient_check import mean_gradient_on_host
from halfstep.engine.events import Details, PendingEvent
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.precision import agreement, scaling
from halfstep.precision.formats import TOP_LEVEL, describe_pin
from halfstep.precision.tracing import FaultTracer, Site
from halfstep.report.analysis.thresholds import GRADIENT_TOLERANCE
from halfstep.runtime.errors import first_line
from halfstep.runtime.patching import callable_children, has_forward

_ERROR_GROWTH_WHEN_UNPINNING = 1.5
"""Taking pins back may make the gradient error this many times what it was with all of them."""

_MINUS_INFINITY = 1
"""The tracer's grade for an output whose only fault is -inf, which a mask may hold on purpose."""


@dataclass(frozen=True)
class PinReason:
    """The failure that a module was pinned for."""

    precision: str
    site: Site | None
    """The operation that failed, or ``None`` if the tracer saw none."""
    error: str | None
    """What it raised, or ``None`` if its result was not finite."""

    def describe(self) -> str:
        """Describe the failure, in words that complete "The operation ..."."""
        if self.site is None:
            return f"at fault in {self.precision} was found by elimination"
        where = f"{self.site.operation} in {describe_pin(self.site.module)}"
        if self.error is not None:
            return f'{where} fails in {self.precision} ("{self.error}")'
        direction = "backward" if self.site.backward else "forward"
        return f"{where} is not finite in {self.precision} in the {direction} pass"

    def event(self, pin: str) -> PendingEvent:
        """Return the event which says that the module ``pin`` was pinned for this reason."""
        failed_in_the_pin = self.site is not None and self.site.module == pin
        pinned = "it" if failed_in_the_pin else describe_pin(pin)
        message = f"The operation {self.describe()}, so {pinned} is now pinned to fp32."
        details: Details = {"module": pin, "failed_precision": self.precision}
        if self.site is not None:
            details["operation"] = self.site.operation
            details["failed_in"] = self.site.module
            if self.error is None:
                details["backward"] = self.site.backward
            else:
                details["error"] = self.error
        return PendingEvent("precision", message, details)


class _Replay(NamedTuple):
    """How a pass went with some pins."""

    gradient_error: float | None
    """The relative distance from fp32's gradient, or ``None`` if the pass failed."""
    raised: Exception | None = None


class PinSearch:
    """Pins what a tracer blames until the step is finite, then takes back all that it can.

    A tracer's word is only a guess: it also sees harmless infinities, and misses a value that
    underflowed upstream of where it did harm. So every pin is confirmed by replay, and when the
    blame falls inside a pin the search widens to the parent, and narrows again afterwards.
    It runs at the lowest loss scale, so that no module is pinned for the scale's sake.
    """

    def __init__(
        self, runner: Runner, micro_batches: Sequence[MicroBatch], config: PassConfig
    ) -> None:
        self._runner = runner
        self._micro_batches = micro_batches
        self._config = replace(config, scale=scaling.FLOOR)
        self._pins: set[str] = set()  # on top of those in the config
        self._widened_pins: set[str] = set()  # those whose children might do in their place
        self._reasons: dict[str, PinReason] = {}
        self._allowed_error = GRADIENT_TOLERANCE

        in_fp32 = config.with_precision("fp32")
        tracer = FaultTracer()
        runner.attempt(micro_batches, in_fp32, tracer=tracer)
        self._suspects_in_fp32 = tracer.suspects
        self._reference_gradient = self._gradient(in_fp32)

    def run(self) -> dict[str, PinReason] | None:
        """Return the new pins with their reasons, or ``None`` if not even pinning all would do."""
        gradient_error = self._add_pins()
        if gradient_error is None:
            return None
        self._allowed_error = max(GRADIENT_TOLERANCE, _ERROR_GROWTH_WHEN_UNPINNING * gradient_error)
        self._remove_needless(sorted(self._pins))
        while True:
            widened = (self._pins & self._widened_pins) - {TOP_LEVEL}
            if not widened:
                return {pin: self._reasons[pin] for pin in sorted(self._pins)}
            self._narrow(min(widened))

    def _add_pins(self) -> float | None:
        """Add pins until the pass works, and return its gradient error. ``None`` if none helps."""
        while True:  # ends, since each round pins a module that was not pinned
            tracer = FaultTracer()
            replay = self._replay(self._pins, tracer)
            gradient_error = replay.gradient_error
            if gradient_error is not None and gradient_error <= GRADIENT_TOLERANCE:
                return gradient_error

            suspects = self._suspects(tracer, replay)
            unpinned = [site for site in suspects if self._pin_covering(site.module) is None]
            if unpinned:
                self._pin(unpinned[0].module, self._reason(unpinned[0], replay))
            elif gradient_error is not None:
                return gradient_error
            elif not self._widen(suspects[0] if suspects else None, replay):
                return None

    def _suspects(self, tracer: FaultTracer, replay: _Replay) -> list[Site]:
        """List the operations that raised, or that are less finite than in fp32, in order."""
        if replay.raised:
            return [tracer.raised_at or Site(module=TOP_LEVEL, operation="forward", backward=False)]
        # Finite is not yet right: an infinity that a clamp or a norm swallows does harm too.
        pass_failed = replay.gradient_error is None
        return [
            site
            for site, badness in tracer.suspects.items()
            if badness > self._suspects_in_fp32.get(site, 0)
            and (pass_failed or badness > _MINUS_INFINITY)
        ]

    def _widen(self, site: Site | None, replay: _Replay) -> bool:
        """Pin the parent of the pin around ``site``, or everything. False if nothing is left."""
        pin = self._pin_covering(site.module) if site else None
        parent = self._callable_parent(pin or TOP_LEVEL)
        wider = [TOP_LEVEL, *self._children(TOP_LEVEL)] if parent == TOP_LEVEL else [parent]
        wider = [name for name in wider if self._pin_covering(name) is None]
        for name in wider:
            self._pin(name, self._reason(site, replay))
        self._widened_pins.update(wider)
        return bool(wider)

    def _remove_needless(self, group: list[str]) -> None:
        """Take back whole groups where that works, so that many needless pins cost few replays."""
        if group and self._works(self._pins - set(group)):
            self._pins -= set(group)
        elif len(group) > 1:
            middle = len(group) // 2
            self._remove_needless(group[:middle])
            self._remove_needless(group[middle:])

    def _narrow(self, pin: str) -> None:
        """Replace a pin by those of its children that are needed, if that works."""
        self._widened_pins.remove(pin)
        children = self._children(pin)
        narrower = (self._pins - {pin}) | set(children)
        if children and self._works(narrower):
            self._pins = narrower
            self._widened_pins.update(children)
            for child in children:
                self._reasons[child] = self._reasons[pin]
            self._remove_needless(children)

    def _works(self, pins: set[str]) -> bool:
        gradient_error = self._replay(pins).gradient_error
        return gradient_error is not None and gradient_error <= self._allowed_error

    def _replay(self, pins: set[str], tracer: FaultTracer | None = None) -> _Replay:
        config = self._config.with_pins(self._config.pins | pins)
        attempt = self._runner.attempt(self._micro_batches, config, tracer=tracer)
        if not attempt.ok:
            return _Replay(gradient_error=None, raised=attempt.error)
        return _Replay(agreement.relative_error(self._gradient(config), self._reference_gradient))

    def _gradient(self, config: PassConfig) -> agreement.Gradient:
        with agreement.without_dropout(self._runner.model):
            attempt = self._runner.attempt(self._micro_batches, config)
        gradient = mean_gradient_on_host(self._runner, attempt)
        self._runner.undo()  # so that this pass is not taken for the step's own
        return gradient

    def _reason(self, site: Site | None, replay: _Replay) -> PinReason:
        error = first_line(replay.raised) if replay.raised else None
        return PinReason(self._config.precision, site, error)

    def _pin(self, name: str, reason: PinReason) -> None:
        """Pin a module, in place of any pins inside it."""
        self._reasons[name] = reason
        self._pins = {pin for pin in self._pins if not _covers(name, pin)} | {name}

    def _pin_covering(self, module: str) -> str | None:
        """Return the outermost pin that holds the module in fp32, if there is one."""
        covering = [pin for pin in self._pins | self._config.pins if _covers(pin, module)]
        return min(covering, key=len, default=None)

    def _callable_parent(self, name: str) -> str:
        """Return the nearest ancestor with a ``forward``, which a ``ModuleList`` has not."""
        while True:
            name = name.rpartition(".")[0]
            if name == TOP_LEVEL or has_forward(self._runner.model.get_submodule(name)):
                return name

    def _children(self, name: str) -> list[str]:
        module = self._runner.model.get_submodule(name)
        return list(dict(callable_children(module, name)))


def _covers(pin: str, module: str) -> bool:
    """Return whether the pin holds the module in fp32. ``TOP_LEVEL`` holds no submodule."""
    return module == pin or (pin != TOP_LEVEL and module.startswith(pin + "."))
