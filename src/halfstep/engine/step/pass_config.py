"""The settings of one forward and backward pass."""

from dataclasses import dataclass, replace

from halfstep.precision import scaling
from halfstep.precision.formats import FP32, Numerics


@dataclass(frozen=True)
class PassConfig:
    """Everything about how a pass is run that recovery or autotuning may change."""

    numerics: Numerics = FP32
    """The precision, and the modules that are pinned: held in fp32 under mixed precision."""
    scale: float = scaling.INITIAL
    """The loss scale. It is used only by a precision that needs one."""
    recompute: bool = False
    """Whether activation checkpointing is on."""
    max_elements: int | None = None
    """The largest micro-batch that is thought to fit in memory, in tensor elements."""
    paths: frozenset[str] = frozenset()
    """The names of the fast paths that are on."""

    @property
    def precision(self) -> str:
        """The name of the precision, such as ``"bf16"``."""
        return self.numerics.precision

    @property
    def pins(self) -> frozenset[str]:
        """The names of the modules that are held in fp32."""
        return self.numerics.pins

    def with_precision(self, precision: str) -> "PassConfig":
        """Return a copy in another precision."""
        return replace(self, numerics=replace(self.numerics, precision=precision))

    def with_pins(self, pins: frozenset[str]) -> "PassConfig":
        """Return a copy with these pinned modules and no others."""
        return replace(self, numerics=replace(self.numerics, pins=pins))

    def with_paths(self, *paths: str) -> "PassConfig":
        """Return a copy with these fast paths and no others."""
        return replace(self, paths=frozenset(paths))

    def without_path(self, path: str) -> "PassConfig":
        """Return a copy with all of its fast paths but this one."""
        return replace(self, paths=self.paths - {path})

    def without_paths(self) -> "PassConfig":
        """Return a copy that runs the reference implementation of everything."""
        return self.with_paths()

    def as_recorded(self) -> "PassConfig":
        """Return a copy without what a CUDA graph does not depend on.

        The loss scale is one of its inputs, and how a batch was split shows in the shapes.
        """
        return replace(self, scale=1.0, max_elements=None)

    def reference(self) -> "PassConfig":
        """Return the copy that others are compared with: in fp32, and without fast paths."""
        return self.without_paths().with_precision("fp32")
