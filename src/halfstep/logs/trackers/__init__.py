"""``--tracker``: a process beside the run that copies its logs to Weights & Biases or MLflow."""
