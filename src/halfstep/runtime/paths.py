"""Another name for the module ``fast_paths``, under which the manual shows it to users."""

import sys

from halfstep.runtime import fast_paths
from halfstep.runtime.fast_paths import (
    COMPILED,
    TRIED_ON,
    FastPath,
    are_tried,
    compilable,
    listening,
    objection,
    refusal,
    taking,
)

# For type checkers and editors, which do not follow the last line.
__all__ = [
    "COMPILED",
    "TRIED_ON",
    "FastPath",
    "are_tried",
    "compilable",
    "listening",
    "objection",
    "refusal",
    "taking",
]

# Importing this gives that very module, so that assigning to ``TRIED_ON`` has an effect too.
sys.modules[__name__] = fast_paths
