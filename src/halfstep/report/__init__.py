"""What a run tells its user: log files, a progress bar, TensorBoard and ``report.html``."""
