"""The ``speaker-encoder`` recipe, trained with the generalised end-to-end (GE2E) loss."""
