"""Planning an epoch's batches, and loading them."""
