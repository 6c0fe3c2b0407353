"""Checkpoints on disk: safetensors and JSON, with checksums and no pickle."""
