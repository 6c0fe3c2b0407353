"""``Stepper``, and the one training loop, ``fit``."""
