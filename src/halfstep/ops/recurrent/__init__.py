"""LSTM and GRU layers whose loops hold only what depends on the step before.

The input's matmul comes before the loop, and each weight's gradient is one matmul after it. The
reference implementations are PyTorch's own modules, whose parameters these layers use.

- ``layer`` runs whole layers on frames packed by ``steps``, with the cells of ``lstm`` and
  ``gru``. Those two modules give the equations, and ``cells`` is what they share.
- ``padded`` runs them in fixed shapes, for a CUDA graph, by the Triton kernels of ``loop``.
"""
