"""What a run tells its user: log files, a progress bar and TensorBoard."""
