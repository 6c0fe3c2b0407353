"""What a run writes as it goes: metrics, events, the progress bar and TensorBoard."""
