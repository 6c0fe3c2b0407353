"""One training step: forward and backward passes, micro-batches, gradient sync and the update."""
