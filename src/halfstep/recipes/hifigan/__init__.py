"""The ``hifigan`` recipe."""
