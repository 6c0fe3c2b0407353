"""Readers of corpus layouts. ``detect.read_corpus`` picks among them."""
