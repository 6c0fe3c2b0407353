"""Corpora that are in shards, or on a server. ``detect`` hands each to its format's reader."""
