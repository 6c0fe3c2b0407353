"""A recurrent cell with location-sensitive attention, under teacher forcing, as in the Tacotrons.

The loop holds only what depends on the step before. Each step computes::

    hidden = cell(projected + context @ context_weight.T, hidden @ hidden_weight.T + hidden_bias)
    query = hidden @ query_weight.T
    activations = tanh(keys + convolve(history, location_kernel) + query)
    weights = normalise(activations @ score_weight)
    context = weights @ values
    history = (weights, sum of all weights so far)

The input's matmul comes before the loop, and the large weights' gradients are single matmuls after
it. The attention is in fp32 in every precision.

``packed`` is that loop with its backward pass written out, and ``fused`` is the same in Triton
kernels. Both take what ``operands`` defines. The reference implementation is a Tacotron's ``step``,
which calls PyTorch's modules once for each step.
"""
