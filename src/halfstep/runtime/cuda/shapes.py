"""Padded sizes. cuDNN plans, and a CUDA graph is recorded, again for each new shape."""


def rounded(size: int, multiple: int) -> int:
    """The next of four sizes to an octave, or the next ``multiple``, a power of two, if larger.

    >>> [rounded(size, 8) for size in (1, 17, 64, 65, 1000)]
    [8, 24, 64, 80, 1024]
    """
    step = max(multiple, (1 << size.bit_length()) >> 3)
    return -(-size // step) * step
