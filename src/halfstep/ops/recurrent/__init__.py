"""Recurrent layers whose loops hold only what depends on the step before."""
