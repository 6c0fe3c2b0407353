"""Dividing the optimizer's state, or the whole model, among the processes (``--shard``)."""
