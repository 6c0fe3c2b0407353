"""The thresholds that training and ``doctor`` must share, so that advice and choice agree."""

GRADIENT_TOLERANCE = 0.05
"""The relative error, in the L2 norm of the whole gradient, up to which a precision agrees."""

MIN_SPEEDUP = 1.03
"""How much faster than fp32 a precision must be to be worth its rounding."""

LOW_HEADROOM = 4.0
"""Values that could grow fewer times than this in fp16 get a warning."""
