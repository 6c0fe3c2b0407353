"""Fine-tuning any recogniser in transformers, on its own processor and forward pass."""
