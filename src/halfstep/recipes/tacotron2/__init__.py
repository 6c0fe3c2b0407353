"""The ``tacotron2`` recipe, which differs from ``tacotron`` in its model and presets only."""
