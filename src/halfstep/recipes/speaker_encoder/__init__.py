"""The ``speaker-encoder`` recipe: GE2E."""
