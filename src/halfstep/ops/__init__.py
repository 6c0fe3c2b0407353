"""Losses and kernels. Each module says what the reference implementation of its fast code is.

- Losses and searches: ``ctc``, ``mmi``, ``transducer``, ``cross_entropy`` and ``monotonic``.
- Layers: ``linear``, ``norm``, ``dropout``, ``layerdrop``, ``multi_head``, ``masked_batch_norm``,
  the convolutions, ``recurrent`` and ``attention_rnn``.
- A batch's layout: ``packing`` and ``lengths``.

A module named ``*_kernels`` imports Triton, so it is imported only where its fast path is on.
``fusion`` says when a kernel may take a layer's place.
"""
