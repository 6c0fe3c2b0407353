"""The sizes that lengths are padded to."""

from halfstep.runtime.cuda.shapes import bucketed_size


def test_lengths_are_rounded_to_a_few_sizes_that_waste_at_most_a_quarter():
    padded_sizes = {size: bucketed_size(size, 8) for size in range(32, 4097)}
    assert all(size <= padded <= 1.25 * size for size, padded in padded_sizes.items())
    octaves = 7
    assert len(set(padded_sizes.values())) == 4 * octaves + 1
