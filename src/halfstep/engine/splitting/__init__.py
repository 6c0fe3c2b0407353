"""Making a batch of some of the examples of another, whatever its structure."""
