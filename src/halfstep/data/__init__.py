"""Corpora, audio, features and batching."""
