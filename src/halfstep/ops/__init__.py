"""Losses and kernels. Each module says what the reference implementation of its fast code is."""
