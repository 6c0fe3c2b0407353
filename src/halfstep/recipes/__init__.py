"""Recipes, and running them: each is a function from ``Options`` to a ``Recipe``."""
