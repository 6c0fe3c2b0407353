"""A run across its steps: state, checkpoints, resuming, batches and validation."""
