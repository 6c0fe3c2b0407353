"""Plain modules that know nothing of training. Their hand-written kernels are in ``ops``."""
