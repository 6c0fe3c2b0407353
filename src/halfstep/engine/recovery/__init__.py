"""What happens when a step fails: triage, retries, fp32 pins, divergence and bad batches."""
