"""The ``tacotron`` recipe, and all that ``tacotron2`` shares with it."""
