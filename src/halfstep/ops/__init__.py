"""Losses and kernels, each with its reference implementation beside its fast versions."""
