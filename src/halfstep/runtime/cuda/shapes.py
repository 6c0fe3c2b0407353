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


def fixed_length(length: int, multiple: int = 1) -> int:
    """Round a batch's longest sequence up to one of eight sizes per octave, and to a multiple."""
    return round_up(_on_grid(length, sizes_per_octave=8), multiple)


def fixed_rows(rows: int) -> int:
    """Round a batch's number of examples up to one of eight sizes per octave."""
    return _on_grid(rows, sizes_per_octave=8)


def fixed_total(frames: int) -> int:
    """Round the number of a batch's packed frames up to one of eight sizes per octave."""
    return round_up(_on_grid(frames, sizes_per_octave=8), 8)


def _on_grid(size: int, sizes_per_octave: int) -> int:
    octave = 1 << max(size.bit_length() - 1, 0)
    return round_up(size, max(octave // sizes_per_octave, 1))
