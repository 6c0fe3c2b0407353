"""Padded sizes. cuDNN plans, and a CUDA graph is recorded, again for each new shape.

Lengths, rows and labels that were rounded independently would give hundreds of shapes. So the epoch
plan (``data/batching/shaped_plan.py``) gives each length one number of rows, and a recipe derives
its other sizes from the length, through ``fixed_count``.
"""

_SIZES_IN_AN_OCTAVE = (16, 18, 20, 22, 24, 26, 28, 32)
"""Seven steps an octave pad a length by 5% on average, and cover 1 to 25 s with 33 sizes."""


def round_up(size: int, multiple: int) -> int:
    """Return the least multiple of ``multiple`` that is at least ``size``."""
    return (size + multiple - 1) // multiple * multiple


def bucketed_size(size: int, multiple: int) -> int:
    """Round up to one of four sizes per octave, and at least to a ``multiple``, a power of two.

    >>> [bucketed_size(size, 8) for size in (1, 17, 64, 65, 1000)]
    [8, 24, 64, 80, 1024]
    """
    next_power_of_two = 1 << size.bit_length()
    quarter_of_octave = next_power_of_two // 8  # the octave spans half of that power
    return round_up(size, max(multiple, quarter_of_octave))


def fixed_length(length: int, multiple: int = 1) -> int:
    """Round a batch's longest sequence up to one of seven sizes per octave, and to a multiple.

    >>> [fixed_length(length) for length in (5, 17, 225, 257, 1000)]
    [5, 18, 256, 288, 1024]
    """
    return round_up(_on_grid(length), multiple)


def fixed_rows(rows: int) -> int:
    """Round a batch's number of examples up to one of seven sizes per octave."""
    return _on_grid(rows)


def fixed_count(count: int, usual: int) -> int:
    """Round a count of labels up to ``usual``, or else to 1.5, 2, 3, 4, 6... times that.

    If ``usual`` follows from the fixed length and holds most batches, this adds few shapes.

    >>> [fixed_count(count, usual=40) for count in (3, 40, 41, 61, 81)]
    [40, 40, 60, 80, 120]
    """
    size = max(usual, 1)
    while size < count:
        one_and_a_half = size + size // 2
        if count <= one_and_a_half:
            return one_and_a_half
        size *= 2
    return size


def _on_grid(size: int) -> int:
    smallest = _SIZES_IN_AN_OCTAVE[0]
    if size <= smallest:
        return size
    scale = 1 << (size.bit_length() - smallest.bit_length())
    return next(step * scale for step in _SIZES_IN_AN_OCTAVE if step * scale >= size)
