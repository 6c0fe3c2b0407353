"""The ``wavernn`` recipe."""
