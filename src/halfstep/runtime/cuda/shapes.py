"""Padded sizes. cuDNN plans, and a CUDA graph is recorded, again for each new shape."""


def round_up(size: int, multiple: int) -> int:
    """Return the least multiple of ``multiple`` that is at least ``size``."""
    return (size + multiple - 1) // multiple * multiple


def bucketed_size(size: int, multiple: int) -> int:
    """Round up to one of four sizes per octave, and at least to a ``multiple``, a power of two.

    >>> [rounded(size, 8) for size in (1, 17, 64, 65, 1000)]
    [8, 24, 64, 80, 1024]
    """
    next_power_of_two = 1 << size.bit_length()
    quarter_of_octave = next_power_of_two // 8  # the octave spans half of that power
    return round_up(size, max(multiple, quarter_of_octave))
