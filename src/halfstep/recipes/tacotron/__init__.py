"""The ``tacotron2`` and ``tacotron`` recipes, which differ in their presets only."""
