"""The flags of ``conformer-rnnt``."""

from dataclasses import dataclass

from halfstep.recipes.conformer.options import ConformerOptions


@dataclass(frozen=True, kw_only=True)
class RnntOptions(ConformerOptions):
    """The settings of a Conformer transducer's run."""
