"""The names with which users' models offer fast paths. ``fast_paths`` defines them."""

from halfstep.runtime.fast_paths import FastPath, compilable

__all__ = ["FastPath", "compilable"]
