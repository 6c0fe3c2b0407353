"""Finding the fewest, innermost modules that must run in fp32 for a step to be finite."""

from collections.abc import Sequence
from dataclasses import replace

from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.runner import PassConfig, Runner
from halfstep.precision import agreement, scaling
from halfstep.precision.formats import TOP, describe_pin
from halfstep.precision.tracing import FaultTracer, Site
from halfstep.report.analysis.thresholds import GRADIENT_TOLERANCE
from halfstep.runtime.errors import first_line
from halfstep.runtime.patching import callable_children, has_forward


def _covers(pin: str, module: str) -> bool:
    return module == pin or (pin != TOP and module.startswith(pin + "."))


class PinSearch:
    """Pins what a tracer blames until the step is finite, then takes back all that it can.

    A tracer's word is only a guess: it also sees harmless infinities, and misses a value that
    underflowed upstream of where it did harm. So every pin is confirmed by replay, and when the
    blame falls inside a pin the search widens to the parent, and narrows again afterwards.
    It runs at the lowest loss scale, so that no module is pinned for the scale's sake.
    """

    def __init__(self, runner: Runner, pieces: Sequence[MicroBatch], choices: PassConfig) -> None:
        self._runner, self._pieces = runner, pieces
        self._choices = replace(choices, scale=scaling.FLOOR)
        self._reasons: dict[str, str] = {}
        self._widened: set[str] = set()
        self._pins: set[str] = set()

        tracer = FaultTracer()
        runner.attempt(pieces, choices.at("fp32"), tracer=tracer)
        self._also_in_fp32 = tracer.suspects
        self._reference = self._gradient(choices.at("fp32"))

    def _gradient(self, choices: PassConfig) -> agreement.Gradient:
        with agreement.without_dropout(self._runner.model):
            gradient = self._runner.mean_gradient(self._runner.attempt(self._pieces, choices))
        self._runner.undo()  # so that this pass is not taken for the step's own
        return gradient

    def run(self) -> dict[str, str] | None:
        """The new pins with the reason for each, or ``None`` if not even pinning all would do."""
        if (error := self._grow()) is None:
            return None
        self._allowed_error = max(GRADIENT_TOLERANCE, 1.5 * error)
        self._shrink(sorted(self._pins))
        while widened := sorted(self._pins & self._widened - {TOP}):
            self._narrow(widened[0])
        return {pin: self._reasons[pin] for pin in sorted(self._pins)}

    def _error(self, pins: set[str], tracer: FaultTracer | None = None) -> float | None:
        """The gradient's distance from fp32's under these pins, or ``None`` if the pass fails."""
        choices = self._choices.pinning(self._choices.numerics.pins | pins)
        self._attempt = self._runner.attempt(self._pieces, choices, tracer=tracer)
        if not self._attempt.ok:
            return None
        return agreement.relative_error(self._gradient(choices), self._reference)

    def _works(self, pins: set[str]) -> bool:
        error = self._error(pins)
        return error is not None and error <= self._allowed_error

    def _covering(self, module: str) -> str | None:
        pins = self._pins | self._choices.numerics.pins
        return min((pin for pin in pins if _covers(pin, module)), key=len, default=None)

    def _grow(self) -> float | None:
        while True:  # ends, since each round pins a module that was not pinned
            tracer = FaultTracer()
            error = self._error(self._pins, tracer)
            if error is not None and error <= GRADIENT_TOLERANCE:
                return error
            # Finite is not yet right: an infinity that a clamp or a norm swallows does harm too.
            sites = [
                site
                for site, badness in tracer.suspects.items()
                if badness > self._also_in_fp32.get(site, 0) and (error is None or badness > 1)
            ]
            if raised := self._attempt.error:
                sites = [tracer.raised_at or Site(TOP, "forward", False)]
            if site := next((site for site in sites if self._covering(site.module) is None), None):
                self._reasons[site.module] = self._reason(site, raised)
                self._pin(site.module)
            elif error is not None:
                return error
            elif not self._widen(sites[0] if sites else None, raised):
                return None

    def _reason(self, site: Site | None, raised: Exception | None) -> str:
        precision = self._choices.numerics.precision
        if site is None:
            return f"at fault in {precision} was found by elimination"
        where = f"{site.operation} in {describe_pin(site.module)}"
        if raised:
            return f'{where} fails in {precision} ("{first_line(raised)}")'
        when = "backward" if site.backward else "forward"
        return f"{where} is not finite in {precision} in the {when} pass"

    def _pin(self, name: str) -> None:
        self._pins = {pin for pin in self._pins if not _covers(name, pin)} | {name}

    def _widen(self, site: Site | None, raised: Exception | None) -> bool:
        model, reason = self._runner.model, self._reason(site, raised)
        parent = (site and self._covering(site.module)) or TOP
        while parent := parent.rpartition(".")[0]:
            if has_forward(model.get_submodule(parent)):
                break
        wider = [parent] if parent else [TOP, *dict(callable_children(model))]
        wider = [name for name in wider if self._covering(name) is None]
        for name in wider:
            self._reasons[name] = reason
            self._pin(name)
        self._widened.update(wider)
        return bool(wider)

    def _shrink(self, group: list[str]) -> None:
        """Take back whole groups where that works, so that many needless pins cost few replays."""
        if group and self._works(self._pins - set(group)):
            self._pins -= set(group)
        elif len(group) > 1:
            self._shrink(group[: len(group) // 2])
            self._shrink(group[len(group) // 2 :])

    def _narrow(self, name: str) -> None:
        self._widened.remove(name)
        children = list(dict(callable_children(self._runner.model.get_submodule(name), name)))
        if children and self._works(narrower := self._pins - {name} | set(children)):
            self._pins = narrower
            self._widened.update(children)
            self._reasons |= dict.fromkeys(children, self._reasons[name])
            self._shrink(children)
