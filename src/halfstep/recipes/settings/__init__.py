"""Applying the flags of ``engine/settings.py`` to whatever a recipe has built."""
