"""Acoustic features, their augmentation and their cache."""
