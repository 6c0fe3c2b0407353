"""The thresholds that training, ``doctor`` and the report share, so that they never disagree."""

GRADIENT_TOLERANCE = 0.05
"""The relative error, in the L2 norm of the whole gradient, up to which a precision agrees."""

MIN_SPEEDUP = 1.03
"""How much faster than fp32 a precision must be to be worth its rounding."""

LOW_HEADROOM = 4.0
"""Values that could grow fewer times than this before they overflow fp16 get a warning."""

MAX_UNDERFLOW_SHARE = 0.5
"""The share of fp16 gradients near underflow above which the loss scale is raised."""

MAX_PHASE_SHARE = {"data": 0.1, "transfer": 0.1, "saving": 0.1, "update": 0.25, "other": 0.25}
"""The share of a step above which a phase is worth advice. The model's passes have no limit."""

MAX_PADDING_SHARE = 0.4
"""The share of the batches above which padding is worth advice."""

MAX_VALIDATION_SHARE = 0.25
"""The share of a run's time above which validation is worth advice."""

NOTABLE_SLOWDOWN = 1.5
"""How many times slower than an earlier run is worth a warning, if something has changed."""

NOTABLE_UNEXPLAINED_SLOWDOWN = 3.0
"""The same if no version or setting has changed. It is higher, as the machine may be busy."""
