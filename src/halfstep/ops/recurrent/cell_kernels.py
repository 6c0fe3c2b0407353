"""The LSTM and GRU cells as Triton functions, for kernels to call on blocks in fp32.

The equations are those of ``lstm`` and ``gru``. The gates come in before their activations, and
the backward functions activate them again: a sigmoid near 1 that was saved in half precision would
have lost its slope.
"""

import triton
import triton.language as tl


@triton.jit
def load_fp32(pointers, mask):
    """Load a block and widen it, with zeros where ``mask`` is false."""
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def load_gates(pointers, mask, WIDTH: tl.constexpr):
    """Load the same block of each of the four gates, given the first gate's pointers."""
    first = load_fp32(pointers, mask)
    second = load_fp32(pointers + WIDTH, mask)
    third = load_fp32(pointers + 2 * WIDTH, mask)
    fourth = load_fp32(pointers + 3 * WIDTH, mask)
    return first, second, third, fourth


@triton.jit
def store_gates(pointers, first, second, third, fourth, mask, WIDTH: tl.constexpr):
    """Store what ``load_gates`` loads."""
    tl.store(pointers, first, mask=mask)
    tl.store(pointers + WIDTH, second, mask=mask)
    tl.store(pointers + 2 * WIDTH, third, mask=mask)
    tl.store(pointers + 3 * WIDTH, fourth, mask=mask)


@triton.jit
def sigmoid(x):
    """Compute the logistic function. Far below zero, the exponential's overflow gives 0."""
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def tanh(x):
    """Compute the hyperbolic tangent, to within about 1e-7."""
    return 2.0 * sigmoid(2.0 * x) - 1.0


@triton.jit
def lstm_forward(i, f, g, o, previous_cell):
    """Return the hidden state and the cell state. Each gate is the sum of both matmuls."""
    cell = sigmoid(f) * previous_cell + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(cell), cell


@triton.jit
def lstm_backward(grad_hidden, grad_cell, i, f, g, o, previous_cell):
    """Return the gradients of ``i``, ``f``, ``g``, ``o`` and ``previous_cell``."""
    input_gate = sigmoid(i)
    forget_gate = sigmoid(f)
    candidate = tanh(g)
    output_gate = sigmoid(o)
    tanh_cell = tanh(forget_gate * previous_cell + input_gate * candidate)

    grad_cell += grad_hidden * output_gate * (1.0 - tanh_cell * tanh_cell)
    grad_i = grad_cell * candidate * input_gate * (1.0 - input_gate)
    grad_f = grad_cell * previous_cell * forget_gate * (1.0 - forget_gate)
    grad_g = grad_cell * input_gate * (1.0 - candidate * candidate)
    grad_o = grad_hidden * tanh_cell * output_gate * (1.0 - output_gate)
    return grad_i, grad_f, grad_g, grad_o, grad_cell * forget_gate


@triton.jit
def gru_forward(r, z, input_n, hidden_n, previous_hidden):
    """Return the hidden state. ``r`` and ``z`` are sums of both matmuls."""
    candidate = tanh(input_n + sigmoid(r) * hidden_n)
    return candidate + sigmoid(z) * (previous_hidden - candidate)


@triton.jit
def gru_backward(grad_hidden, r, z, input_n, hidden_n, previous_hidden):
    """Return the gradients of ``r``, ``z``, ``input_n``, ``hidden_n`` and ``previous_hidden``.

    The last lacks what flows back through the hidden matmul.
    """
    reset = sigmoid(r)
    update = sigmoid(z)
    candidate = tanh(input_n + reset * hidden_n)

    grad_input_n = grad_hidden * (1.0 - update) * (1.0 - candidate * candidate)
    grad_r = grad_input_n * hidden_n * reset * (1.0 - reset)
    grad_z = grad_hidden * (previous_hidden - candidate) * update * (1.0 - update)
    return grad_r, grad_z, grad_input_n, grad_input_n * reset, grad_hidden * update
