"""What each process proposes after a failed pass, and how the proposals become one."""

from dataclasses import dataclass, field

from halfstep.engine.events import DivergenceFound, PendingEvent
from halfstep.engine.step.pass_config import PassConfig
from halfstep.precision.formats import Numerics


@dataclass(frozen=True)
class Verdict:
    """One process's proposal for the replay. It is sent to the others, so it holds no tensors."""

    config: PassConfig
    events: list[PendingEvent] = field(default_factory=list)
    divergence: DivergenceFound | None = None
    """Set if the weights are ruined, so that no replay would help."""
    error: str | None = None
    """Set if the user's code raised an error that no setting avoids."""


def merge_configs(proposals: list[PassConfig], before: PassConfig) -> PassConfig:
    """Return the config that makes every change to ``before`` that any process proposes."""
    recompute = before.recompute
    if any(proposal.recompute != before.recompute for proposal in proposals):
        recompute = not before.recompute
    paths = before.paths.intersection(*(proposal.paths for proposal in proposals))

    # What fits in memory depends on those two, so a size that was found with others is void.
    sizes = [
        proposal.max_elements
        for proposal in proposals
        if proposal.max_elements and proposal.recompute == recompute and proposal.paths == paths
    ]
    precision = before.precision
    if any(proposal.precision == "fp32" for proposal in proposals):
        precision = "fp32"
    pins = frozenset(pin for proposal in proposals for pin in proposal.pins)
    return PassConfig(
        numerics=Numerics(precision, pins),
        scale=min(proposal.scale for proposal in proposals),
        recompute=recompute,
        max_elements=min(sizes, default=None),
        paths=paths,
    )
